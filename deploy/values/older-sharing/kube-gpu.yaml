# doslab.io/gpu-memory in units of 256 MiB, on the cards that kube-gpu's scheduler chooses.
sources:
  - source: nvidia
    share: {memory: 256Mi, limit: vcuda}
    assigned-by: doslab.io
runtimeClassName: nvidia
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
