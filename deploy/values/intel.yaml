# Intel's cards, and the monitoring resource without which xpumanager cannot start.
sources:
  - source: intel
    # Write `single` if your xpumanager asks for gpu.intel.com/monitoring.
    monitoring: split
