# NVIDIA's cards, and their MIG instances by size, as in nvidia.com/mig-1g.10gb. The pods are privileged, to list those.
sources:
  - source: nvidia
    partitions: mixed
runtimeClassName: nvidia
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
