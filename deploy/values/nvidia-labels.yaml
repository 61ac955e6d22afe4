# Only the labels, beside NVIDIA's own device plugin.
sources:
  - source: nvidia
plugin:
  enabled: false
runtimeClassName: nvidia
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
