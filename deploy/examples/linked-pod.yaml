# Four Intel cards, preferably on a node where four are all linked to each other. Gt is strict.
apiVersion: v1
kind: Pod
metadata:
  name: linked
spec:
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions:
              - {key: linkmap.feature.node.kubernetes.io/intel.free-mesh-size, operator: Gt, values: ["3"]}
        - weight: 50
          preference:
            matchExpressions:
              - {key: linkmap.feature.node.kubernetes.io/intel.mesh-size, operator: Gt, values: ["3"]}
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/dri; sleep 3600"]
      resources:
        limits: {gpu.intel.com/i915: 4}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
