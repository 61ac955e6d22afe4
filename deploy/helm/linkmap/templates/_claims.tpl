{{/*
The kubelet cannot end a pod without its claims' driver. So a plugin whose last rule with `api: dra` is removed keeps its
mounts and rights, until an upgrade finds none of those claims left.

Takes (list $ ENTRIES GROUP), and gives some text if the plugin that runs for GROUP now may have such claims. A new group
takes over from those that are being removed.
*/}}
{{- define "linkmap.hasEarlierClaims" -}}
{{- $root := first . }}
{{- if $root.Capabilities.APIVersions.Has "resource.k8s.io/v1" }}
{{- $names := list }}
{{- range index . 1 }}{{ $names = append $names (.name | default "") }}{{ end }}
{{- $own := list }}
{{- $removed := list }}
{{- $name := (last .).name }}
{{- range (lookup "apps/v1" "DaemonSet" $root.Release.Namespace "").items }}
  {{- $labels := .spec.selector.matchLabels | default dict }}
  {{- $group := get $labels "linkmap/node-group" }}
  {{- if eq (toJson (omit $labels "linkmap/node-group")) (include "linkmap.selector" (list $root "plugin") | fromYaml | toJson) }}
    {{- if eq $group $name }}{{ $own = append $own . }}{{ else if not (has $group $names) }}{{ $removed = append $removed . }}{{ end }}
  {{- end }}
{{- end }}
{{- range $own | default $removed }}
  {{- $volumes := dict }}
  {{- range .spec.template.spec.volumes }}{{ $_ := set $volumes .name . }}{{ end }}
  {{- if and $volumes.registry $volumes.config }}
    {{- $config := dig "data" "config.yaml" "" (lookup "v1" "ConfigMap" $root.Release.Namespace $volumes.config.configMap.name) }}
    {{- if or (regexMatch `api"?: "?dra` $config) (include "linkmap.hasUnofferedClaims" $root) }}true{{ end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Gives some text if a claim is allocated one of linkmap's devices on a node that offers none through DRA. */}}
{{- define "linkmap.hasUnofferedClaims" -}}
{{- $pools := dict }}
{{- range (lookup "resource.k8s.io/v1" "ResourceSlice" "" "").items }}
  {{- if and (eq .spec.driver "linkmap") .spec.devices }}{{ $_ := set $pools .spec.pool.name true }}{{ end }}
{{- end }}
{{- range (lookup "resource.k8s.io/v1" "ResourceClaim" "" "").items }}
  {{- range dig "status" "allocation" "devices" "results" list . }}
    {{- if and (eq .driver "linkmap") (not (hasKey $pools .pool)) }}true{{ end }}
  {{- end }}
{{- end }}
{{- end }}
