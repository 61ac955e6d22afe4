# Four pods that stay in one multi-node NVLink domain, such as a GB200 rack. The rule needs `imex: true`.
apiVersion: batch/v1
kind: Job
metadata:
  name: one-clique
spec:
  completions: 4
  parallelism: 4
  completionMode: Indexed
  template:
    metadata:
      labels: {app: one-clique}
    spec:
      restartPolicy: Never
      affinity:
        # The first pod may go to any node that has the label, and the others follow it.
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: linkmap.feature.node.kubernetes.io/nvidia.clique
              labelSelector:
                matchLabels: {app: one-clique}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          image: busybox:1.37
          command: [ls, /dev/nvidia-caps-imex-channels]
          resources:
            limits: {nvidia.com/gpu: 4}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
