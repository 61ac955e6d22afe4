# 4 GiB, and from a quarter to half of one card's time. It goes with deploy/values/older-sharing/gemini.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: time-share
  annotations:
    kubeshare/gpu_request: "0.25"
    kubeshare/gpu_limit: "0.5"
spec:
  schedulerName: linkmap
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep POD_; sleep 3600"]
      resources:
        limits: {nvidia.com/gpu-memory: 4}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
