# Two workers with two NVIDIA cards each, preferably linked. Add the runtimeClassName that your recipe in docs/install.md needs.
apiVersion: batch/v1
kind: Job
metadata:
  name: linked
spec:
  completions: 2
  parallelism: 2
  template:
    spec:
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - {key: linkmap.feature.node.kubernetes.io/nvidia.free-mesh-size, operator: Gt, values: ["1"]}
            - weight: 50
              preference:
                matchExpressions:
                  - {key: linkmap.feature.node.kubernetes.io/nvidia.mesh-size, operator: Gt, values: ["1"]}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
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
