resources:
  - {source: intel, unit: tile, name: a.b/c, model: 0x0bd5, monitoring: off, by-path: all, links: require}
  - source: nvidia
    cdi-kind: a.b/gpu
    ignore-xids: [13, "31"]
    assigned-by: &prefix linkmap
    share: {memory: 1Gi, card-memory: 8Gi, limit: hami, cores: 30}
  - {source: cambricon, cnmon: /bin/cnmon, share: {sriov: 2, recreate-vfs: true, policy: pack}}
  - {source: dev, name: a.b/d, match: ^tty, assigned-by: *prefix, share: {replicas: 2}}
