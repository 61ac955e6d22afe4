{{- range $group := (include "linkmap.plan" . | fromJson).groups }}
{{- if and $.Values.plugin.enabled $group.api }}
{{- $role := include "linkmap.objectClusterName" (list $ "plugin" $group) }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "linkmap.metadata" (list $ "plugin" $group) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch{{ if $group.prefixes }}, patch{{ end }}]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if has "linkmap" $group.prefixes }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  {{- end }}
  {{- /* Before 1.30 there is no DRA, and no policy that could confine these rights. */}}
  {{- if and $group.dra (semverCompare ">=1.30.0" (include "linkmap.kubeVersion" $)) }}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch]}
  {{- end }}
  {{- if $group.kubeGpu }}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
---
{{ include "linkmap.binding" (list (list $ "plugin" $group) $role $role) }}
{{- end }}
{{- end }}
