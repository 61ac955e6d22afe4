# Kueue starts this Job only once a single NVLink domain has room for all of its pods.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata:
  name: nvlink
spec:
  levels:
    - nodeLabel: linkmap.feature.node.kubernetes.io/nvidia.clique
    - nodeLabel: kubernetes.io/hostname
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: nvlink
spec:
  topologyName: nvlink
  # A flavor with a topology needs at least one label. Give one that your NVLink nodes have.
  nodeLabels: {kubernetes.io/os: linux}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: nvlink
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]
      flavors:
        - name: nvlink
          resources:
            - {name: nvidia.com/gpu, nominalQuota: 144}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: nvlink
spec:
  clusterQueue: nvlink
---
apiVersion: batch/v1
kind: Job
metadata:
  name: one-clique-queued
  labels: {kueue.x-k8s.io/queue-name: nvlink}
spec:
  completions: 4
  parallelism: 4
  completionMode: Indexed
  template:
    metadata:
      annotations:
        kueue.x-k8s.io/podset-required-topology: linkmap.feature.node.kubernetes.io/nvidia.clique
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          command: [ls, /dev/nvidia-caps-imex-channels]
          resources:
            limits: {nvidia.com/gpu: 4}
