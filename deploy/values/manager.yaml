# The demo's devices as example.com/memory in GiB, placed by the manager. Works on any cluster.
sources:
  - source: file
    file: demo.json
    name: example.com/memory
    share: {memory: 1Gi}
    assigned-by: linkmap
manager:
  enabled: true
