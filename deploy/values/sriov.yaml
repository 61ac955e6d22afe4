# Four virtual functions of each card. The plugin is privileged, since it writes to /sys.
sources:
  - source: cambricon
    share: {sriov: 4}
tolerations:
  - {key: cambricon.com/mlu, operator: Exists, effect: NoSchedule}
