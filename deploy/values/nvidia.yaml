# NVIDIA's cards, on nodes with the NVIDIA Container Toolkit.
sources:
  - source: nvidia
# Leave this out where NVIDIA's runtime is the default.
runtimeClassName: nvidia
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
