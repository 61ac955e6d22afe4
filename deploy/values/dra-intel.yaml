# Intel's cards through DRA. xpumanager's monitoring resource stays with the device plugin API.
sources:
  - {source: intel, api: dra, monitoring: split}
dra:
  classes:
    # Pods that ask for gpu.intel.com/i915 keep working, on clusters with DRAExtendedResource.
    - {name: intel-i915, resource: gpu.intel.com/i915, extendedResourceName: gpu.intel.com/i915}
