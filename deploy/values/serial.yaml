# Every USB serial adapter, in one pool.
sources:
  - source: dev
    name: example.com/serial
    match: "^ttyUSB[0-9]+$"
