# The content of smarter-device-manager's conf.yaml.
smarter:
  - devicematch: ^fuse$
    nummaxdevices: 1000
