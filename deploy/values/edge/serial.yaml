# Every USB serial adapter, as one resource.
sources:
  - source: dev
    name: example.com/serial
    match: "^ttyUSB[0-9]+$"
