# The monitoring resource opens every card. Before Kubernetes 1.30, apply this in each namespace but xpumanager's.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: no-gpu-monitoring
spec:
  hard:
    requests.gpu.intel.com/i915_monitoring: 0
    requests.gpu.intel.com/xe_monitoring: 0
    requests.gpu.intel.com/monitoring: 0
