# cambricon.com/mlu-mem in GiB, as Cambricon's mlu-share mode has it.
sources:
  - source: cambricon
    share: {memory: 1Gi, limit: split}
tolerations:
  - {key: cambricon.com/mlu, operator: Exists, effect: NoSchedule}
