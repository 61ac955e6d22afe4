{{- /*
A pod with Intel's monitoring resource opens every card. Whoever may create a pod that Pod Security's `baseline` refuses
is trusted with the node anyway. The tests below are those of `baseline` that are the same in each of its versions since 1.19.
*/}}
{{- if and (include "linkmap.plan" . | fromJson).intelMonitoring (semverCompare ">=1.30.0" (include "linkmap.kubeVersion" .)) }}
{{- $name := include "linkmap.objectClusterName" (list . "intel-monitoring") }}
{{- $containers := "(object.spec.containers + object.spec.?initContainers.orValue([]))" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # A pod's extended resources cannot change later.
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    # Kubernetes demands a limit for each extended resource that a container requests.
    - name: asks-for-the-monitoring-resource
      expression: >-
        {{ $containers }}.exists(container, dyn(container).?resources.?limits.orValue({}).exists(name,
        name.matches("^gpu[.]intel[.]com/(.*_)?monitoring$") && string(dyn(container).resources.limits[name]) != "0"))
    - name: is-outside-the-named-namespaces
      expression: {{ printf "!(request.namespace in %s)" (.Values.plugin.intelMonitoringNamespaces | default list | toJson) | quote }}
  variables:
    - name: containers
      expression: {{ $containers }}
    - name: contexts
      expression: variables.containers.map(container, dyn(container).?securityContext.orValue({})) + [dyn(object.spec).?securityContext.orValue({})]
  validations:
    - reason: Forbidden
      message: >-
        Intel's monitoring resource opens every card of a node, so it is only for pods that Pod Security's baseline would refuse,
        such as xpumanager's, and for the namespaces in linkmap's chart value plugin.intelMonitoringNamespaces
      expression: >-
        object.spec.?hostNetwork.orValue(false) || object.spec.?hostPID.orValue(false) || object.spec.?hostIPC.orValue(false)
        || object.spec.?volumes.orValue([]).exists(volume, has(volume.hostPath))
        || variables.containers.exists(container, container.?ports.orValue([]).exists(port, port.?hostPort.orValue(0) != 0))
        || variables.contexts.exists(context, context.?privileged.orValue(false)
        || context.?capabilities.?add.orValue([]).exists(capability, !(capability in ["AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER",
        "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"]))
        || context.?seccompProfile.?type.orValue("") == "Unconfined" || context.?appArmorProfile.?type.orValue("") == "Unconfined"
        || !context.?seLinuxOptions.?type.orValue("").matches("^(container_.*)?$"))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
