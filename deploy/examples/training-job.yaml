# One process for each of four of NVIDIA's cards, on one node. Nothing in it is particular to linkmap.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 2
  template:
    spec:
      # Add `runtimeClassName: nvidia` if your other jobs have it.
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          # Use your own image, and a command such as [torchrun, --standalone, --nproc-per-node=4, train.py].
          image: busybox:1.37
          command: [sleep, "3600"]
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        # NCCL and data loaders need more than a container's usual 64 MiB.
        - {name: shared-memory, emptyDir: {medium: Memory}}
