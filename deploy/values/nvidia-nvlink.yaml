# Nodes in a multi-node NVLink domain, such as GB200 racks. IMEX's daemon and its channel 0 must be set up on them.
sources:
  - source: nvidia
    imex: true
runtimeClassName: nvidia
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
