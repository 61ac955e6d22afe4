# NVIDIA's cards, given to pods by the names in a spec from `nvidia-ctk cdi generate`.
sources:
  - source: nvidia
    cdi-kind: nvidia.com/gpu
# For linkmap's own pods. Workloads need none.
runtimeClassName: nvidia
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
