# A pair with at least 24 lanes between its cards, or wait.
# Keep the `.?`: without it, one card that lacks the attribute fails the whole attempt to schedule the pod.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: wide-2
spec:
  spec:
    devices:
      requests:
        - name: cards
          exactly:
            deviceClassName: linkmap
            count: 2
            selectors:
              - cel:
                  expression: device.attributes["linkmap"].?lanes2.orValue(0) >= 24
      constraints:
        - matchAttribute: linkmap/group2
---
# Four cards with a width of at least 24, or wait.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: wide-4
spec:
  spec:
    devices:
      requests:
        - name: cards
          exactly:
            deviceClassName: linkmap
            count: 4
            selectors:
              - cel:
                  expression: device.attributes["linkmap"].?width4.orValue(0) >= 24
      constraints:
        - matchAttribute: linkmap/group4
