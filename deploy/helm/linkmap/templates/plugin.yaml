{{- range $group := (include "linkmap.plan" . | fromJson).groups }}
{{- if $.Values.plugin.enabled }}
{{- $entries := list (ternary "pod-watch" "no-pod-watch" $group.api) (ternary "time-shares" "" $group.timeShares) (ternary "api/dra" "" $group.dra)
      (ternary "hands-out" "" $group.handsOut) | compact }}
{{- $needs := include "linkmap.needsOf" (dict "root" $ "program" "plugin" "serves" $group.rules "entries" $entries) | fromJson }}
{{- $annotations := dict "checksum/config" (list $group.rules $group.config | toJson | sha256sum) }}
---
{{ include "linkmap.daemonSet" (dict "root" $ "group" $group "program" "plugin" "needs" (list $needs) "annotations" $annotations) }}
      {{- /* Kubernetes fills each of these from the other, so one that is left out keeps its last value. */}}
      {{- $account := ternary (include "linkmap.objectName" (list $ "plugin" $group)) "default" $group.api }}
      serviceAccountName: {{ $account }}
      serviceAccount: {{ $account }}
      {{- if not $group.api }}
      automountServiceAccountToken: false
      {{- end }}
      containers:
        - name: plugin
          {{- include "linkmap.image" $ | nindent 10 }}
          command: [/usr/local/bin/linkmap-plugin]
          args:
            - --config=/etc/linkmap/config.yaml
            - --root=/host
            - --listen=:8080
            - --log-format={{ $.Values.logFormat }}
            {{- with $group.name }}
            - --node-group={{ . }}
            {{- end }}
            {{- if $group.drainsDra }}
            - --registry-dir=/var/lib/kubelet/plugins_registry
            {{- end }}
            {{- if $group.watchPods }}
            - --watch-pods
            {{- end }}
            {{- if $group.timeShares }}
            - --manager={{ include "linkmap.name" $ }}-manager.{{ $.Release.Namespace }}.svc:9797
            {{- end }}
            {{- range $.Values.plugin.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- include "linkmap.probes" 8080 | nindent 10 }}
          {{- include "linkmap.nodeContainer" (list $needs $.Values.plugin) | nindent 10 }}
{{- end }}
{{- end }}
