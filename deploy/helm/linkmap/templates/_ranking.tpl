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
Takes (list OFFERS NAMES), for a pod that can get any resource of NAMES. Gives as JSON what the names of the labels start with by which it is ranked.
A source's labels describe the best of its ranked resources, so they serve if those are just the ones that the pod can get. Otherwise each resource's own do.
*/}}
{{- define "linkmap.labelPrefixes" -}}
{{- $offers := first . }}
{{- $names := last . }}
{{- $prefixes := list }}
{{- range $offer := $offers }}
  {{- if and .isRanked (has .name $names) }}
    {{- $prefix := .source }}
    {{- range $offers }}
      {{- $isConfusable := ternary (ne .isRanked (has .name $names)) (eq .name $offer.name) (eq .source $offer.source) }}
      {{- /* With a longer name, `free-lanes-lost` would not fit in a label's key. */}}
      {{- if and $isConfusable (le (len $offer.name) 47) }}{{ $prefix = replace "/" "_" $offer.name }}{{ end }}
    {{- end }}
    {{- $prefixes = append $prefixes $prefix }}
  {{- end }}
{{- end }}
{{- uniq $prefixes | toJson }}
{{- end }}

{{/*
Works out which pods the policies are for, as JSON:

  prefixes  maps each resource of whole cards to a list of what the names of its labels start with
  claims    is that list for DRA's class, which has the whole cards of any source
  managed   lists a regular expression for each resource that the manager places
*/}}
{{- define "linkmap.ranked" -}}
{{- $rules := list }}
{{- range (include "linkmap.plan" . | fromJson).groups }}{{ $rules = concat $rules .rules }}{{ end }}
{{- $ranked := dict "prefixes" dict "managed" list }}
{{- $offers := list }}
{{- range $rule := $rules }}
  {{- $names := include "linkmap.resourcesOf" . | fromJsonArray }}
  {{- $isMixed := eq (.partitions | default "") "mixed" }}
  {{- $isRanked := not (or (eq .source "dev") (eq (.unit | default "") "tile") .share .isTimeSliced) }}
  {{- range ternary (append $names "amd.com/spx_nps1") $names (and $isMixed (eq .source "amd")) }}
    {{- $offers = append $offers (dict "name" . "source" $rule.source "isRanked" $isRanked "isDra" (eq ($rule.api | default "") "dra")) }}
  {{- end }}
  {{- if eq (get . "assigned-by") "linkmap" }}
    {{- range $names }}{{ $_ := set $ranked "managed" (append $ranked.managed (replace "." "[.]" .)) }}{{ end }}
    {{- if $isMixed }}
      {{- $_ := set $ranked "managed" (append $ranked.managed (ternary "amd[.]com/[a-z]px_nps.+" "nvidia[.]com/mig-.+" (eq .source "amd"))) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- /* This maps each name in a pod's limits to the resources that the pod can get by it. */}}
{{- $namesByLimit := dict }}
{{- $rankedOffers := list }}
{{- $claimable := list }}
{{- range $offer := $offers }}
  {{- if .isRanked }}
    {{- $rankedOffers = append $rankedOffers . }}
    {{- if .isDra }}{{ $claimable = append $claimable .name }}{{ end }}
    {{- $limits := ternary list (list .name) .isDra }}
    {{- range ($.Values.dra).classes }}
      {{- if and .extendedResourceName (eq .resource $offer.name) }}{{ $limits = append $limits .extendedResourceName }}{{ end }}
    {{- end }}
    {{- range $limits }}{{ $_ := set $namesByLimit . (append (get $namesByLimit . | default list) $offer.name) }}{{ end }}
  {{- end }}
{{- end }}
{{- range $limit, $names := $namesByLimit }}
  {{- $_ := set $ranked.prefixes $limit (include "linkmap.labelPrefixes" (list $offers $names) | fromJsonArray) }}
{{- end }}
{{- set $ranked "claims" (include "linkmap.labelPrefixes" (list $rankedOffers $claimable) | fromJsonArray) | toJson }}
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
