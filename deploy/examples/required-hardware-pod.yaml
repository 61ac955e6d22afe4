# Runs only on cards with two tiles.
#
# WARNING: a restarting kubelet kills running pods whose required affinity no longer matches.
# Require only model, memory-mib, tiles and clique, which outlast an outage. Never require free-mesh-size.
apiVersion: v1
kind: Pod
metadata:
  name: two-tiles
spec:
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: linkmap.feature.node.kubernetes.io/intel.tiles, operator: In, values: ["2"]}
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/dri; sleep 3600"]
      resources:
        limits: {gpu.intel.com/i915: 1}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
