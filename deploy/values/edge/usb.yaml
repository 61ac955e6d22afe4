# A USB adapter by its vendor and product, and FUSE for ten pods at once, in generic-device-plugin's format.
sources:
  - source: dev
    name: devic.es/ch340
    groups:
      - usb: [{vendor: "1a86", product: "7523"}]
  - source: dev
    name: devic.es/fuse
    groups:
      - count: 10
        paths: [{path: /dev/fuse}]
