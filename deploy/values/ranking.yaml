# Ranks nodes by their free links, beside NVIDIA's, AMD's or Intel's own plugin, which keeps handing out the cards.
# Nodes without such cards get no pod. fleet.yaml explains the labels by which they are found.
#
# If a vendor's plugin offers partitions, give its rule the same `partitions`. If it shares cards, add `share: {replicas: N}`.
ranking:
  enabled: true
nodeGroups:
  - name: nvidia
    sources:
      - {source: nvidia, api: none}
    # Leave this out where NVIDIA's runtime is the default.
    runtimeClassName: nvidia
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            # The GPU Operator changes this label to clear a node for a driver upgrade.
            - matchExpressions: [{key: nvidia.com/gpu.deploy.device-plugin, operator: In, values: ["true"]}]
            - matchExpressions:
                - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
                - {key: nvidia.com/gpu.deploy.device-plugin, operator: DoesNotExist}
            - matchExpressions:
                - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
                - {key: nvidia.com/gpu.deploy.device-plugin, operator: DoesNotExist}
            - matchExpressions:
                - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
                - {key: nvidia.com/gpu.deploy.device-plugin, operator: DoesNotExist}

  - name: amd
    sources:
      - {source: amd, api: none}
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

  - name: intel
    sources:
      - {source: intel, api: none}
    runtimeClassName: ""
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            - matchExpressions: [{key: feature.node.kubernetes.io/pci-0380_8086.present, operator: In, values: ["true"]}]
            - matchExpressions: [{key: gpu.intel.com/family, operator: In, values: [Max_Series, Flex_Series]}]
