# NVIDIA's cards, on nodes that the GPU Operator manages.
sources:
  - source: nvidia
runtimeClassName: nvidia
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
nodeSelector:
  # The operator changes this label to clear a node for a driver upgrade or a MIG change.
  nvidia.com/gpu.deploy.device-plugin: "true"
  # From operator 26.7, add this one too. The operator then also waits until the pods have gone.
  # nvidia.com/gpu.deploy.client: "true"
