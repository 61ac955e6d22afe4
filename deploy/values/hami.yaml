# nvidia.com/gpu-memory in GiB, held to its size by HAMi-core.
sources:
  - source: nvidia
    share: {memory: 1Gi, limit: hami}
runtimeClassName: nvidia
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
