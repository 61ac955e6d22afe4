{{- /* Takes (list PATH KEYS): the map at PATH may differ from its old self only in KEYS. */}}
{{- define "linkmap.onlyKeys" -}}
{{- /* The object is a Pod or a Node, so it has no one type to check against. */}}
{{- $new := printf "dyn(object).%s.orValue({})" (first .) }}
{{- $old := printf "dyn(oldObject).%s.orValue({})" (first .) }}
{{- $keys := toJson (last .) -}}
{{ $new }}.all(k, k in {{ $keys }} || (k in {{ $old }} && {{ $old }}[k] == {{ $new }}[k])) && {{ $old }}.all(k, k in {{ $keys }} || k in {{ $new }})
{{- end }}
{{- range $group := (include "linkmap.plan" . | fromJson).groups }}
{{- if and $.Values.plugin.enabled $.Values.plugin.admissionPolicy $group.prefixes }}
{{- if semverCompare "<1.30.0" (include "linkmap.kubeVersion" $) }}
{{- fail (printf "the admission policy that confines the plugin needs Kubernetes 1.30, not %s; set plugin.admissionPolicy=false to go without it, or give `helm template` a --kube-version" $.Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $name := include "linkmap.objectClusterName" (list $ "plugin" $group) }}
{{- $podKeys := list }}
{{- range $group.prefixes }}{{ $podKeys = concat $podKeys (list (print . "/gpu-uuid") (print . "/gpu-assigned")) }}{{ end }}
{{- $counts := list "doslab.io/gpu-count" "doslab.io/gpu-core" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, nodes, nodes/status]}
  matchConditions:
    - name: from-the-plugin
      expression: request.userInfo.username == "system:serviceaccount:{{ $.Release.Namespace }}:{{ include "linkmap.objectName" (list $ "plugin" $group) }}"
  variables:
    - name: isPod
      expression: request.resource.resource == "pods"
    - name: target
      expression: 'variables.isPod ? dyn(oldObject.spec).?nodeName.orValue("") : oldObject.metadata.name'
  validations:
    - message: linkmap-plugin may change only its own node and that node's pods
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [variables.target]
    - message: linkmap-plugin may change only its own annotations
      expression: >-
        variables.isPod
        ? {{ include "linkmap.onlyKeys" (list "metadata.?annotations" $podKeys) }}
        : {{ include "linkmap.onlyKeys" (list "metadata.?annotations" (list "linkmap/topology")) }}
    - message: linkmap-plugin may not change a spec, labels, owners or finalizers
      expression: >-
        object.?spec == oldObject.?spec
        && ["labels", "ownerReferences", "finalizers", "generateName"].all(k, dyn(object.metadata)[?k] == dyn(oldObject.metadata)[?k])
    - message: linkmap-plugin may change only kube-gpu's counts in a node's status
      expression: >-
        variables.isPod || (
        dyn(object.status).all(k, k in dyn(oldObject.status))
        && dyn(oldObject.status).all(k, k in ["capacity", "allocatable"] || dyn(object.status)[?k] == dyn(oldObject.status)[?k])
        && {{ include "linkmap.onlyKeys" (list "status.?capacity" $counts) }}
        && {{ include "linkmap.onlyKeys" (list "status.?allocatable" $counts) }})
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
