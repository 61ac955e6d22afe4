{{- range $group := (include "linkmap.plan" . | fromJson).groups }}
{{- if $group.sidecars }}
{{- $needs := dict }}
{{- range $source, $rules := $group.sidecars }}
{{- $_ := set $needs $source (include "linkmap.needsOf" (dict "root" $ "program" "sidecar" "serves" $rules "entries" list) | fromJson) }}
{{- end }}
---
{{ include "linkmap.daemonSet" (dict "root" $ "group" $group "program" "sidecar" "needs" (values $needs) "annotations" dict) }}
      automountServiceAccountToken: false
      containers:
        {{- range $index, $source := keys $group.sidecars | sortAlpha }}
        {{- $rules := get $group.sidecars $source }}
        {{- $rule := first $rules }}
        {{- $port := add 8080 $index }}
        {{- $partitions := $rule.partitions }}
        {{- range $rules }}{{ if has .partitions (list "single" "mixed") }}{{ $partitions = .partitions }}{{ end }}{{ end }}
        {{- $checksFabric := true }}
        {{- range $rules }}{{ if eq (get . "fabric-check" | toString) "false" }}{{ $checksFabric = false }}{{ end }}{{ end }}
        - name: {{ $source }}
          {{- include "linkmap.image" $ | nindent 10 }}
          command: [/usr/local/bin/linkmap-sidecar]
          args:
            {{- range $flag, $value := (get $needs $source).flags }}
            - {{ print "--" $flag "=" $value | quote }}
            {{- end }}
            {{- range include "linkmap.cardFlags" (list $rules $rule) | fromJsonArray }}
            - {{ quote . }}
            {{- end }}
            {{- with $partitions }}
            - --partitions={{ . }}
            {{- end }}
            {{- with $rule.library }}
            - {{ print "--library=" . | quote }}
            {{- end }}
            {{- if hasKey $rule "ignore-xids" }}
            {{- /* There is no XID 0, so that stands for an empty list. */}}
            - --ignore-xids={{ get $rule "ignore-xids" | join "," | default "0" }}
            {{- end }}
            {{- if hasKey $rule "recover-after-seconds" }}
            - --recover-after-seconds={{ get $rule "recover-after-seconds" | int }}
            {{- end }}
            {{- if not $checksFabric }}
            - --fabric-check=false
            {{- end }}
            {{- if $.Values.sidecar.vendorLabels }}
            - --vendor-labels
            {{- end }}
            - --on-exit=keep
            - --startup-delay=0
            - --interval={{ int $.Values.sidecar.interval }}
            - --expiry={{ int $.Values.sidecar.expiry }}
            - --listen=:{{ $port }}
            - --log-format={{ $.Values.logFormat }}
            {{- range $.Values.sidecar.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- include "linkmap.probes" $port | nindent 10 }}
          {{- include "linkmap.nodeContainer" (list (get $needs $source) $.Values.sidecar) | nindent 10 }}
        {{- end }}
{{- end }}
{{- end }}
