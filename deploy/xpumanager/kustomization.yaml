# List this directory under `components` in the kustomization that deploys xpumanager.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
    target: {kind: DaemonSet, name: intel-xpumanager}
