# Four linked devices of the demo. The template is in dra-require.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: dra-demo
spec:
  resourceClaims:
    - {name: cards, resourceClaimTemplateName: linked-4}
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep LINKMAP; sleep 3600"]
      resources:
        claims: [{name: cards}]
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
