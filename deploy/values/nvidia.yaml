sources:
  - source: nvidia
# Leave this out where NVIDIA's runtime is the default.
runtimeClassName: nvidia
