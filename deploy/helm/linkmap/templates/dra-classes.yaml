{{- $plan := include "linkmap.plan" . | fromJson }}
{{- /* On an older cluster the plugin says why it cannot serve those rules, and serves the others. */}}
{{- if and $plan.groups (semverCompare ">=1.34.0" (include "linkmap.kubeVersion" .)) }}
{{- $classes := (.Values.dra).classes }}
{{- $names := list }}
{{- range $classes }}{{ $names = append $names .name }}{{ end }}
{{- if or (has "linkmap" $names) (ne (len $names) (len (uniq $names))) }}
{{- fail "dra.classes: each class needs a name of its own, and linkmap is the chart's" }}
{{- end }}
{{- /* A cluster with several releases has the class once. The first release that needs it makes it, and leaves it for the others. */}}
{{- if $plan.dra }}
{{- $owner := dig "metadata" "annotations" nil (lookup "resource.k8s.io/v1" "DeviceClass" "" "linkmap") | default dict }}
{{- $release := print (get $owner "meta.helm.sh/release-namespace") "/" (get $owner "meta.helm.sh/release-name") }}
{{- if has $release (list "/" (print .Release.Namespace "/" .Release.Name)) }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: linkmap
  annotations: {helm.sh/resource-policy: keep}
spec:
  selectors:
    - cel:
        expression: device.driver == "linkmap" && device.attributes["linkmap"].kind == "card"
{{- end }}
{{- end }}
{{- range $classes }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ quote .name }}
spec:
  selectors:
    - cel:
        expression: device.driver == "linkmap" && device.attributes["linkmap"].resource == {{ quote .resource }}
  {{- with .extendedResourceName }}
  extendedResourceName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
