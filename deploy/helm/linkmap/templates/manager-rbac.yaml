{{- $plan := include "linkmap.plan" . | fromJson }}
{{- if $plan.manager }}
{{- $account := list . "manager" }}
{{- $role := include "linkmap.objectClusterName" $account }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "linkmap.metadata" $account | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch{{ if $plan.timeShares }}, patch{{ end }}]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [{{ include "linkmap.lease" . }}]}
---
{{ include "linkmap.binding" (list $account $role $role) }}
---
{{ include "linkmap.binding" (list $account (include "linkmap.objectClusterName" (list . "scheduler")) "system:kube-scheduler") }}
---
{{ include "linkmap.binding" (list $account (include "linkmap.objectClusterName" (list . "volume-scheduler")) "system:volume-scheduler") }}
{{- end }}
