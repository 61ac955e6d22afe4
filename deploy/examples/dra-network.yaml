# Two linked cards, each with a network card of another driver under the same PCIe root.
# Each constraint names its requests. Without that it binds all four, and no network card has `group2`.
# Replace `dranet` with the DeviceClass of your network driver.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: linked-2-with-network
spec:
  spec:
    devices:
      requests:
        - {name: card0, exactly: {deviceClassName: linkmap}}
        - {name: nic0, exactly: {deviceClassName: dranet}}
        - {name: card1, exactly: {deviceClassName: linkmap}}
        - {name: nic1, exactly: {deviceClassName: dranet}}
      constraints:
        - {requests: [card0, card1], matchAttribute: linkmap/group2}
        - {requests: [card0, nic0], matchAttribute: resource.kubernetes.io/pcieRoot}
        - {requests: [card1, nic1], matchAttribute: resource.kubernetes.io/pcieRoot}
