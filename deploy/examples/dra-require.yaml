# Two, four or eight linked cards of any vendor, or wait. `count` must be the N of groupN: part of a group may be unlinked.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: linked-2
spec:
  spec:
    devices:
      requests:
        - {name: cards, exactly: {deviceClassName: linkmap, count: 2}}
      constraints:
        - matchAttribute: linkmap/group2
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: linked-4
spec:
  spec:
    devices:
      requests:
        - {name: cards, exactly: {deviceClassName: linkmap, count: 4}}
      constraints:
        - matchAttribute: linkmap/group4
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: linked-8
spec:
  spec:
    devices:
      requests:
        - {name: cards, exactly: {deviceClassName: linkmap, count: 8}}
      constraints:
        - matchAttribute: linkmap/group8
