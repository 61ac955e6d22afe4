# For nodes whose container runtime has the handler `nvidia`. The GPU Operator makes this by itself.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: nvidia
handler: nvidia
