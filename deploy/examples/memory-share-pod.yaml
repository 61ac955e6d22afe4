# 5 GiB on one card, placed by the manager. It goes with deploy/values/manager.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: memory-share
spec:
  schedulerName: linkmap
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep LINKMAP; sleep 3600"]
      resources:
        limits: {example.com/memory: 5}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
