# Each tile of a Max 1550 as a device of its own.
sources:
  - source: intel
    name: gpu.intel.com/tile
    unit: tile
    monitoring: split
