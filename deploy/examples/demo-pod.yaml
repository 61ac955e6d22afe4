# Two of the demo's devices, preferably on a node where a linked pair is free.
apiVersion: v1
kind: Pod
metadata:
  name: demo
spec:
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions:
              - {key: linkmap.feature.node.kubernetes.io/file.free-mesh-size, operator: Gt, values: ["1"]}
        - weight: 50
          preference:
            matchExpressions:
              - {key: linkmap.feature.node.kubernetes.io/file.mesh-size, operator: Gt, values: ["1"]}
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep LINKMAP; sleep 3600"]
      resources:
        limits: {example.com/accel: 2}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
