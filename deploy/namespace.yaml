# linkmap's node pods mount host paths, which Pod Security allows only at the level `privileged`.
apiVersion: v1
kind: Namespace
metadata:
  name: linkmap
  labels:
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
