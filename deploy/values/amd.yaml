# AMD's cards. If any is partitioned, add `partitions: single` or `mixed`, which makes the pods privileged.
sources:
  - source: amd
tolerations:
  - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
