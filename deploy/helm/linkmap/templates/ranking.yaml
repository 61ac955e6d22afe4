{{- /* Gives each new pod that asks for whole cards the preferred node affinities of files/ranking.yaml. */}}
{{- $values := .Values.ranking | default dict }}
{{- $ranked := include "linkmap.ranked" . | fromJson }}
{{- if and $values.enabled (or $ranked.prefixes $ranked.claims) }}
{{- if not .Values.plugin.enabled }}
{{- fail "ranking.enabled needs plugin.enabled, since the plugin writes the labels. To keep another plugin, give the rule `api: none`" }}
{{- end }}
{{- $api := include "linkmap.mutatingApi" (list . "ranking.enabled" "paste the affinity from deploy/examples/ranked-pods.yaml into your pods, with plugin.watchPods=true") }}
{{- $file := .Files.Get "files/ranking.yaml" | fromYaml }}
{{- $terms := concat $file.links (ternary list $file.pack (eq (toString $values.pack) "false")) }}
{{- $names := keys $ranked.prefixes | sortAlpha | toJson }}
{{- $mostPrefixes := len $ranked.claims }}
{{- range $ranked.prefixes }}{{ $mostPrefixes = max $mostPrefixes (len .) }}{{ end }}
{{- $isOurTemplate := `claim.?resourceClaimTemplateName.orValue("").matches("^(best|linked|wide)-[1-9][0-9]?$")` }}
{{- $preferred := "/spec/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution" }}
{{ include "linkmap.podPolicy" (list . "ranking" $api) }}
    - name: asks-for-cards
      expression: >-
        {{- include "linkmap.asksFor" (print "name in " $names) | nindent 8 }}
        {{- if $ranked.claims }}
        || object.spec.?resourceClaims.orValue([]).exists(claim, {{ $isOurTemplate }})
        {{- end }}
    {{- /* The terms may have been pasted, or restored from a backup, or added by another release. */}}
    - name: is-not-ranked-yet
      expression: >-
        !object.spec.?affinity.?nodeAffinity.?preferredDuringSchedulingIgnoredDuringExecution.orValue([]).exists(term,
        term.?preference.?matchExpressions.orValue([]).exists(test,
        test.?key.orValue("").matches("^linkmap[.]feature[.]node[.]kubernetes[.]io/.+[.]free-(width-[0-9]+|lanes-lost)$")))
  variables:
    - name: names
      expression: {{ quote $names }}
    {{- /* Init containers run one at a time, each beside the sidecars that have started before it. */}}
    - name: containers
      expression: object.spec.?initContainers.orValue([]) + object.spec.containers
    - name: stays
      expression: >-
        variables.containers.transformList(at, container, at >= size(variables.containers) - size(object.spec.containers)
        || dyn(container).?restartPolicy.orValue("") == "Always")
    - name: counts
      expression: >-
        variables.names.map(name, variables.containers.map(container,
        quantity(string(dyn(container).?resources.?limits[?name].orValue("0"))).asInteger())).map(limits,
        limits.transformList(now, limit, limit + limits.transformList(earlier, held, earlier < now && variables.stays[earlier], held).sum()).max())
    - name: counted
      expression: ([0] + variables.counts).max()
    - name: cards
      expression: >-
        variables.counted > 0 ? variables.counted : object.spec.?resourceClaims.orValue([])
        .filter(claim, {{ $isOurTemplate }}).map(claim, int(claim.resourceClaimTemplateName.split("-")[1])).sum()
    {{- /* A pod with cards of several resources is ranked by the one of which it has most. */}}
    - name: prefixes
      expression: >-
        variables.counted > 0 ? dyn({{ toJson $ranked.prefixes }})[variables.names[variables.counts.indexOf(variables.counted)]] : dyn({{ toJson $ranked.claims }})
    - name: size
      expression: 'string(variables.cards >= 16 ? 16 : variables.cards >= 8 ? 8 : variables.cards)'
    - name: terms
      expression: >-
        [
        {{- range $terms }}
        {"applies": dyn(variables.cards >= {{ .min | default 2 }}{{ with .max }} && variables.cards <= {{ . }}{{ end }}), "weight": dyn({{ .weight }}), "all": dyn({{ toJson .all }})},
        {{- end }}
        ].filter(term, term.applies)
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (object.spec.?affinity.hasValue() ? [] : [JSONPatch{op: "add", path: "/spec/affinity", value: {}}])
          + (object.spec.?affinity.?nodeAffinity.hasValue() ? [] : [JSONPatch{op: "add", path: "/spec/affinity/nodeAffinity", value: {}}])
          + (object.spec.?affinity.?nodeAffinity.?preferredDuringSchedulingIgnoredDuringExecution.hasValue() ? []
          : [JSONPatch{op: "add", path: {{ quote $preferred }}, value: []}])
          {{- range until (int $mostPrefixes) }}
          + (size(variables.prefixes) <= {{ . }} ? [] : variables.terms.map(term, JSONPatch{op: "add", path: "{{ $preferred }}/-", value: {
          "weight": term.weight, "preference": dyn({"matchExpressions": term.all.map(test, test.replace("-N", "-" + variables.size).split(" ")).map(test, {
          "key": dyn("linkmap.feature.node.kubernetes.io/" + variables.prefixes[{{ . }}] + "." + test[0]), "operator": dyn(test[1]), "values": dyn([test[2]])})})}}))
          {{- end }}
          {{- if $values.overrideSpreading }}
          {{- /* Any constraint turns the scheduler's default ones off. This one counts no pod. */}}
          + (size(object.spec.?topologySpreadConstraints.orValue([])) > 0 ? [] : [JSONPatch{op: "add", path: "/spec/topologySpreadConstraints",
          value: [{"maxSkew": dyn(1), "topologyKey": dyn("kubernetes.io/hostname"), "whenUnsatisfiable": dyn("ScheduleAnyway"),
          "labelSelector": dyn({"matchLabels": {"linkmap/matches-no-pod": "true"}})}]}])
          {{- end }}
{{- end }}
