{{- /* Gives the manager each new pod that asks for one of its resources, and names no other scheduler. */}}
{{- $managed := (include "linkmap.ranked" . | fromJson).managed }}
{{- if and .Values.manager.adoptPods (not .Values.cleanUp) }}
{{- if not (and .Values.manager.enabled $managed) }}
{{- fail "manager.adoptPods needs manager.enabled, and a rule with `assigned-by: linkmap`" }}
{{- end }}
{{- $scheduler := .Values.manager.scheduler.name }}
{{- $api := include "linkmap.mutatingApi" (list . "manager.adoptPods" (printf "give your pods `schedulerName: %s`" $scheduler)) }}
{{ include "linkmap.podPolicy" (list . "adopt-pods" $api) }}
    {{- /* The API server has filled in this name by now. */}}
    - name: has-the-default-scheduler
      expression: object.spec.?schedulerName.orValue("default-scheduler") == "default-scheduler"
    - name: asks-for-a-managed-resource
      expression: >-
        {{- include "linkmap.asksFor" (printf "name.matches(\"^(%s)$\")" (uniq $managed | join "|")) | nindent 8 }}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: {{ printf `[JSONPatch{op: "add", path: "/spec/schedulerName", value: %s}]` (toJson $scheduler) | quote }}
{{- end }}
