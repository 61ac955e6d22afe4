# The affinities that `ranking.enabled` gives pods of 1, 2, 4 and 8 of NVIDIA's cards. Paste them where a cluster has no
# MutatingAdmissionPolicy, and install with plugin.watchPods. For another vendor, replace `nvidia.` in each key with its source.
apiVersion: v1
kind: Pod
metadata:
  name: ranked-1
spec:
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 30, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-lanes-lost, operator: Lt, values: ["1"]}]}}
        - {weight: 7, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-lanes-lost, operator: Lt, values: ["4"]}]}}
        - {weight: 5, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-lanes-lost, operator: Lt, values: ["8"]}]}}
        - {weight: 4, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-lanes-lost, operator: Lt, values: ["12"]}]}}
        - {weight: 6, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-lanes-lost, operator: Lt, values: ["16"]}]}}
        - {weight: 9, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-lanes-lost, operator: Lt, values: ["24"]}]}}
        - {weight: 7, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Lt, values: ["9"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["2"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["3"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["4"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["5"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["6"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["7"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["8"]}]}}
        - {weight: 9, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["100"]}]}}
        - {weight: 4, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["50"]}]}}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep NVIDIA"]
      resources:
        limits: {nvidia.com/gpu: 1}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Pod
metadata:
  name: ranked-2
spec:
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 8, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["0"]}]}}
        - {weight: 7, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["1"]}]}}
        - {weight: 9, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["3"]}]}}
        - {weight: 2, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["5"]}]}}
        - {weight: 9, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["7"]}]}}
        - {weight: 2, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["11"]}]}}
        - {weight: 11, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["17"]}]}}
        - {weight: 18, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["23"]}]}}
        - {weight: 8, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["35"]}]}}
        - {weight: 2, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Lt, values: ["17"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["3"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["4"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["5"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["6"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["7"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["8"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["1"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["50"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["3"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["75"]}]}}
        - {weight: 10, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["11"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["100"]}]}}
        - {weight: 5, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Gt, values: ["11"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["50"]}]}}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep NVIDIA"]
      resources:
        limits: {nvidia.com/gpu: 2}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Pod
metadata:
  name: ranked-4
spec:
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 8, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["0"]}]}}
        - {weight: 7, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["1"]}]}}
        - {weight: 9, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["3"]}]}}
        - {weight: 2, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["5"]}]}}
        - {weight: 9, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["7"]}]}}
        - {weight: 2, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["11"]}]}}
        - {weight: 11, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["17"]}]}}
        - {weight: 18, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["23"]}]}}
        - {weight: 8, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["35"]}]}}
        - {weight: 2, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Lt, values: ["1"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["5"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["6"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["7"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-count, operator: Lt, values: ["8"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["1"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["50"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["3"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["75"]}]}}
        - {weight: 10, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["11"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["100"]}]}}
        - {weight: 5, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-4, operator: Gt, values: ["11"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["50"]}]}}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep NVIDIA"]
      resources:
        limits: {nvidia.com/gpu: 4}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Pod
metadata:
  name: ranked-8
spec:
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 8, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["0"]}]}}
        - {weight: 7, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["1"]}]}}
        - {weight: 9, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["3"]}]}}
        - {weight: 2, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["5"]}]}}
        - {weight: 9, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["7"]}]}}
        - {weight: 2, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["11"]}]}}
        - {weight: 11, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["17"]}]}}
        - {weight: 18, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["23"]}]}}
        - {weight: 8, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["35"]}]}}
        - {weight: 2, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-2, operator: Lt, values: ["1"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["1"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["50"]}]}}
        - {weight: 1, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["3"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["75"]}]}}
        - {weight: 10, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["11"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["100"]}]}}
        - {weight: 5, preference: {matchExpressions: [{key: linkmap.feature.node.kubernetes.io/nvidia.free-width-8, operator: Gt, values: ["11"]},
            {key: linkmap.feature.node.kubernetes.io/nvidia.free-percent, operator: Lt, values: ["50"]}]}}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep NVIDIA"]
      resources:
        limits: {nvidia.com/gpu: 8}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
