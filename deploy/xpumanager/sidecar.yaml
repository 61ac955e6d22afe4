# The container has the name of Intel's sidecar, so it replaces that one where it is present.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: intel-xpumanager
spec:
  template:
    spec:
      containers:
        - name: xelink-sidecar
          image: linkmap:0.3.0
          imagePullPolicy: IfNotPresent
          # Our flags are in the command, so that the args given to Intel's sidecar still apply.
          command: [/usr/local/bin/linkmap-sidecar, --on-exit=keep, --listen=:29998]
          # No readiness probe: it would take xpumanager out of its Service too.
          livenessProbe:
            httpGet: {path: /healthz, port: 29998}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 5m, memory: 16Mi}
            limits: {cpu: 200m, memory: 128Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: features-d, mountPath: /etc/kubernetes/node-feature-discovery/features.d/}
      volumes:
        - name: features-d
          hostPath: {path: /etc/kubernetes/node-feature-discovery/features.d/, type: DirectoryOrCreate}
