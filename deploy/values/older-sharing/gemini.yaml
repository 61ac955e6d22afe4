# nvidia.com/gpu-memory in GiB, with time shares that Gemini enforces.
sources:
  - source: nvidia
    share: {memory: 1Gi, limit: gemini}
    assigned-by: linkmap
runtimeClassName: nvidia
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
manager:
  enabled: true
