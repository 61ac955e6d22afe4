# The pods are privileged, since cndev opens the cards' device nodes.
sources:
  - source: cambricon
tolerations:
  - {key: cambricon.com/mlu, operator: Exists, effect: NoSchedule}
