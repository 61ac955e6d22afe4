# Intel's cards, and the monitoring resource without which xpumanager cannot start.
sources:
  - source: intel
    monitoring: split
