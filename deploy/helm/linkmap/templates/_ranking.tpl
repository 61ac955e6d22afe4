{{/* Takes a rule, and gives as JSON the names of the resources that it can offer, but for those of `partitions: mixed`. */}}
{{- define "linkmap.resourcesOf" -}}
{{- $names := dict "nvidia" (list "nvidia.com/gpu") "amd" (list "amd.com/gpu") "cambricon" (list "cambricon.com/mlu")
      "intel" (list "gpu.intel.com/i915" "gpu.intel.com/xe") }}
{{- if (.share).memory }}
  {{- $names = dict "nvidia" (list "nvidia.com/gpu-memory") "amd" (list "amd.com/gpu-memory") "cambricon" (list "cambricon.com/mlu-mem")
        "intel" (list "gpu.intel.com/i915-memory" "gpu.intel.com/xe-memory") }}
{{- end }}
{{- ternary (list .name) (get $names .source | default list) (not (empty .name)) | toJson }}
{{- end }}

{{/*
Works out which pods the policies are for, as JSON:

  prefixes  maps each resource of whole cards to what the names of its labels start with
  claims    lists those starts for DRA's class, which has the whole cards of any source
  managed   lists a regular expression for each resource that the manager places
*/}}
{{- define "linkmap.ranked" -}}
{{- $rules := list }}
{{- range (include "linkmap.plan" . | fromJson).groups }}{{ $rules = concat $rules .rules }}{{ end }}
{{- $ranked := dict "prefixes" dict "claims" list "managed" list }}
{{- $whole := list }}
{{- $namesBySource := dict }}
{{- $withoutDra := list }}
{{- range $rules }}
  {{- $names := include "linkmap.resourcesOf" . | fromJsonArray }}
  {{- if and (ne .source "dev") (ne (.unit | default "") "tile") (not .share) (not .isTimeSliced) }}
    {{- $cards := $names }}
    {{- if and (eq .source "amd") (eq (.partitions | default "") "mixed") }}{{ $cards = append $names "amd.com/spx_nps1" }}{{ end }}
    {{- $whole = append $whole (dict "source" .source "api" .api "names" $cards) }}
    {{- if ne (.api | default "") "dra" }}{{ $withoutDra = append $withoutDra .source }}{{ end }}
    {{- $_ := set $namesBySource .source (concat (get $namesBySource .source | default list) $cards | uniq) }}
  {{- end }}
  {{- if eq (get . "assigned-by") "linkmap" }}
    {{- range $names }}{{ $_ := set $ranked "managed" (append $ranked.managed (replace "." "[.]" .)) }}{{ end }}
    {{- if eq (.partitions | default "") "mixed" }}
      {{- $_ := set $ranked "managed" (append $ranked.managed (ternary "amd[.]com/[a-z]px_nps.+" "nvidia[.]com/mig-.+" (eq .source "amd"))) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $rule := $whole }}
  {{- range $name := .names }}
    {{- /* A source's labels describe the best of its resources. A longer name would not fit in a label's key. */}}
    {{- $hasOwnLabels := and (gt (len (get $namesBySource $rule.source)) 1) (le (len $name) 47) }}
    {{- $prefix := ternary (replace "/" "_" $name) $rule.source $hasOwnLabels }}
    {{- if eq ($rule.api | default "") "dra" }}
      {{- /* A claim can have the cards of any of a source's resources, unless some are not DRA's. */}}
      {{- $_ := set $ranked "claims" (append $ranked.claims (ternary $prefix $rule.source (has $rule.source $withoutDra)) | uniq) }}
    {{- else }}
      {{- $_ := set $ranked.prefixes $name $prefix }}
    {{- end }}
    {{- range ($.Values.dra).classes }}
      {{- if and .extendedResourceName (eq .resource $name) }}{{ $_ := set $ranked.prefixes .extendedResourceName $prefix }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $ranked }}
{{- end }}

{{/* Takes (list $ VALUE REMEDY), and gives the version of the policies' API that the cluster serves. */}}
{{- define "linkmap.mutatingApi" -}}
{{- $root := first . }}
{{- $served := $root.Capabilities.APIVersions }}
{{- if $served.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1
{{- else if $served.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1beta1
{{- else if semverCompare ">=1.36.0" (include "linkmap.kubeVersion" $root) -}}
admissionregistration.k8s.io/v1
{{- else }}
{{- fail (print (index . 1) " needs a MutatingAdmissionPolicy, which this cluster does not serve. Kubernetes 1.36 does. On 1.34 and 1.35, give the API server "
      "--feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true. "
      "Otherwise set " (index . 1) "=false, and " (last .) ". "
      "For `helm template`, pass --api-versions admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy") }}
{{- end }}
{{- end }}

{{/*
Takes (list $ NAME API), and gives a policy's binding, and then the start of the policy, up to its own match conditions.
An error in an expression leaves the pod as it is. The policy runs again if a webhook has changed the pod.
*/}}
{{- define "linkmap.podPolicy" -}}
{{- $name := include "linkmap.objectClusterName" (slice . 0 2) -}}
apiVersion: {{ last . }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
---
apiVersion: {{ last . }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector: {{ ((first .).Values.ranking).namespaceSelector | default dict | toJson }}
    objectSelector:
      matchExpressions: [{key: linkmap/ranking, operator: NotIn, values: ["off"]}]
  matchConditions:
    - name: has-no-node
      expression: object.spec.?nodeName.orValue("") == ""
{{- end }}

{{/* Takes a test of `name`, and gives an expression that is true if a container asks for some of such a resource. */}}
{{- define "linkmap.asksFor" -}}
(object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
dyn(container).?resources.?limits.orValue({}).exists(name, {{ . }} && string(dyn(container).resources.limits[name]) != "0"))
{{- end }}
