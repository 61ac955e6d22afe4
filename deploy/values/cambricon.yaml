# The pods are privileged, since cndev opens the cards' device nodes.
sources:
  - source: cambricon
