# One card, through NVIDIA's runtime where that is not the default.
apiVersion: v1
kind: Pod
metadata:
  name: gpu
spec:
  runtimeClassName: nvidia
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [nvidia-smi, -L]
      resources:
        limits: {nvidia.com/gpu: 1}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
