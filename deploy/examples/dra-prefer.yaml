# The best-linked cards that a node has free, or else any of one resource.
# Do not go above four: the scheduler would try every order of the free cards on each node that has too few.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: best-1
spec:
  spec:
    devices:
      requests:
        - name: cards
          firstAvailable:
            - {name: best, deviceClassName: linkmap, count: 1}
            - {name: any, deviceClassName: linkmap, count: 1}
      constraints:
        - {requests: [cards/best], matchAttribute: linkmap/group1}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: best-2
spec:
  spec:
    devices:
      requests:
        - name: cards
          firstAvailable:
            - {name: best, deviceClassName: linkmap, count: 2}
            - {name: any, deviceClassName: linkmap, count: 2}
      constraints:
        - {requests: [cards/best], matchAttribute: linkmap/group2}
        - matchAttribute: linkmap/resource
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: best-4
spec:
  spec:
    devices:
      requests:
        - name: cards
          firstAvailable:
            - {name: best, deviceClassName: linkmap, count: 4}
            - {name: any, deviceClassName: linkmap, count: 4}
      constraints:
        - {requests: [cards/best], matchAttribute: linkmap/group4}
        - matchAttribute: linkmap/resource
