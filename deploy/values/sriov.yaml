# Four virtual functions of each card. The plugin is privileged, since it writes to /sys.
sources:
  - source: cambricon
    share: {sriov: 4}
