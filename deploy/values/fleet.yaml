# NVIDIA's, AMD's and Intel's cards in one release. Nodes without such cards get no pod.
#
# Node Feature Discovery labels a node with the class and vendor of each PCI device, as in pci-0302_10de.present.
# The GPU Operator's NFD writes only pci-10de.present. AMD's and Intel's cards then need their vendors' own NFD rules.
nodeGroups:
  - name: nvidia
    sources:
      - source: nvidia
    # Leave this out where NVIDIA's runtime is the default.
    runtimeClassName: nvidia
    # Under the GPU Operator, add the nodeSelector of nvidia-operator.yaml here, so that the pods leave for a driver upgrade.
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            - matchExpressions: [{key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}]
            - matchExpressions: [{key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}]
            - matchExpressions: [{key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}]

  # The Instinct cards have the class 0380, or 1200 from the MI300 on. The last label is the AMD GPU Operator's.
  - name: amd
    sources:
      - source: amd
    runtimeClassName: ""
    tolerations:
      - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            - matchExpressions: [{key: feature.node.kubernetes.io/pci-0380_1002.present, operator: In, values: ["true"]}]
            - matchExpressions: [{key: feature.node.kubernetes.io/pci-1200_1002.present, operator: In, values: ["true"]}]
            - matchExpressions: [{key: feature.node.kubernetes.io/amd-gpu, operator: In, values: ["true"]}]

  # The Max and Flex cards have the class 0380. Integrated graphics have 0300, and pci-8086.present also matches network cards.
  # Some machines give 0380 to integrated graphics too. If you have those, install Intel's NFD rules, and keep only the last term.
  - name: intel
    sources:
      - source: intel
        monitoring: split
    runtimeClassName: ""
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            - matchExpressions: [{key: feature.node.kubernetes.io/pci-0380_8086.present, operator: In, values: ["true"]}]
            - matchExpressions: [{key: gpu.intel.com/family, operator: In, values: [Max_Series, Flex_Series]}]
