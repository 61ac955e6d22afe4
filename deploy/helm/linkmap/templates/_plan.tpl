{{/*
Works out from the values what the release runs, as JSON:

  groups      the node groups in force, each as "linkmap.group" gives it. Without `nodeGroups` there is one, with no name
  manager     whether there is a manager
  timeShares  whether the manager serves time shares
  dra         whether any plugin serves DRA
  intelMonitoring  whether any plugin offers Intel's monitoring resource
*/}}
{{- define "linkmap.plan" -}}
{{- $values := .Values }}
{{- $entries := $values.nodeGroups | default (list (dict "sources" $values.sources)) }}
{{- $configs := list }}
{{- range list "smarter" "generic" "nvidia" }}{{ if get $values . }}{{ $configs = append $configs . }}{{ end }}{{ end }}
{{- if $values.cleanUp }}
  {{- $entries = list }}
{{- else if $values.demo }}
  {{- $entries = list (dict "sources" (list (dict "source" "file" "name" "example.com/accel" "file" "demo.json"))) }}
{{- else if gt (len $configs) 1 }}
  {{- fail (print "give only one of " (join " and " $configs) ", or install a release for each") }}
{{- else if $configs }}
  {{- range $entries }}{{ range .sources }}{{ if eq (.api | default "") "none" }}
    {{- fail (print (first $configs) ": this file would override a rule with `api: none`, and linkmap would take the other plugin's place. Remove one of the two") }}
  {{- end }}{{ end }}{{ end }}
  {{- $config := get $values (first $configs) }}
  {{- $config = ternary $config (toPrettyJson $config) (kindIs "string" $config) }}
  {{- $keys := fromYaml $config }}
  {{- if eq (toString $keys.kind) "ConfigMap" }}{{ fail (print (first $configs) ": this is a ConfigMap; pass the text of one entry of its `data`") }}{{ end }}
  {{- if kindIs "slice" $keys.resources }}{{ fail (print (first $configs) ": this is linkmap's own config; put its rules under `sources`") }}{{ end }}
  {{- $rule := dict "source" "dev" }}
  {{- if $values.nvidia }}{{ $rule = include "linkmap.nvidiaRule" (list $keys $values.sources) | fromJson }}{{ end }}
  {{- $entries = list (dict "sources" (list $rule) "config" $config) }}
{{- end }}
{{- $manager := and $values.manager.enabled (not $values.cleanUp) }}
{{- $plan := dict "groups" list "manager" $manager "timeShares" (and $manager $values.manager.timeShares) "dra" false }}
{{- $names := list }}
{{- range $entries }}
  {{- if has .name $names }}{{ fail (printf "nodeGroups: two groups have the name %s" .name) }}{{ end }}
  {{- $names = append $names .name }}
  {{- $group := include "linkmap.group" (list $ $entries .) | fromJson }}
  {{- $_ := set $plan "groups" (append $plan.groups $group) }}
  {{- $plan = merge $plan (pick $group "timeShares" "dra" "intelMonitoring") }}
{{- end }}
{{- toJson $plan }}
{{- end }}

{{/*
Takes (list $ ENTRIES ENTRY), for an entry of `nodeGroups`, and gives as JSON:

  name, rules, files  the group's name, its rules, and the topology files that they can name
  config              another plugin's config file, if the plugin reads that. The rules then only say what the pods need
  placement           its nodeSelector, affinity, tolerations and runtimeClassName
  sidecars            for each source that has a sidecar, its rules
  prefixes            each `assigned-by` of its rules
  api, watchPods      whether its plugin has API access, and whether the values ask for the pod watch
  follows, handsOut   whether it has a rule with `api: none`, and one without
  dra, kubeGpu, timeShares  whether its plugin serves DRA, stands in for kube-gpu's, or takes time shares
  intelMonitoring     whether its plugin offers Intel's monitoring resource
  drainsDra           whether it serves DRA only for the claims that earlier rules have left
*/}}
{{- define "linkmap.group" -}}
{{- $root := first . }}
{{- $values := $root.Values }}
{{- $entry := last . }}
{{- $where := ternary (printf "nodeGroups: %v: sources" $entry.name) "sources" (hasKey $entry "name") }}
{{- $group := dict "name" ($entry.name | default "") "rules" (deepCopy ($entry.sources | default list)) "files" (deepCopy ($values.files | default dict))
      "config" ($entry.config | default "") "placement" dict "sidecars" dict "prefixes" list "dra" false "kubeGpu" false
      "follows" false "handsOut" false }}
{{- /* Time shares are of cards that are shared by memory, so a node group without those does not get their rights. */}}
{{- $timeShares := and $values.manager.enabled $values.manager.timeShares }}
{{- $_ := set $group "timeShares" (and $timeShares (not $group.name)) }}
{{- if not $group.rules }}{{ fail (print $where ": give at least one rule") }}{{ end }}
{{- range list "nodeSelector" "affinity" "tolerations" "runtimeClassName" }}
  {{- $_ := set $group.placement . (get (ternary $entry $values (hasKey $entry .)) .) }}
{{- end }}
{{- range $group.rules }}
  {{- $share := .share | default dict }}
  {{- $limit := $share.limit | default "" }}
  {{- $prefix := get . "assigned-by" }}
  {{- /* YAML reads a bare `off` as false. */}}
  {{- if kindIs "bool" .monitoring }}{{ $_ := set . "monitoring" "off" }}{{ end }}
  {{- if and $values.plugin.enabled (has .monitoring (list "split" "single")) }}{{ $_ := set $group "intelMonitoring" true }}{{ end }}
  {{- if and .library (eq .source "cambricon") }}{{ fail (print $where ": set host.cndevDir instead of `library`") }}{{ end }}
  {{- if and (eq $limit "gemini") (not $values.manager.enabled) }}{{ fail "`limit: gemini` needs manager.enabled" }}{{ end }}
  {{- if and (eq .source "file") (not (hasKey $group.files (.file | default ""))) }}
    {{- if ne (.file | default "") "demo.json" }}{{ fail (printf "%s: the file %v is not in `files`" $where .file) }}{{ end }}
    {{- $_ := set $group.files "demo.json" ($root.Files.Get "files/demo.json") }}
  {{- end }}
  {{- if and $values.sidecar.enabled (ne .source "dev") }}
    {{- $_ := set $group.sidecars .source (append (get $group.sidecars .source | default list) .) }}
  {{- end }}
  {{- if $prefix }}{{ $_ := set $group "prefixes" (append $group.prefixes $prefix | uniq) }}{{ end }}
  {{- if eq (.api | default "") "dra" }}{{ $_ := set $group "dra" true }}{{ end }}
  {{- $_ := set $group (ternary "follows" "handsOut" (eq (.api | default "") "none")) true }}
  {{- if and (eq $prefix "doslab.io") (eq $limit "vcuda") }}{{ $_ := set $group "kubeGpu" true }}{{ end }}
  {{- if or (eq $limit "gemini") (and $timeShares $share.memory) }}{{ $_ := set $group "timeShares" true }}{{ end }}
{{- end }}
{{- if and (not $group.dra) (include "linkmap.hasEarlierClaims" (list $root (index . 1) $group)) }}
  {{- $_ := set (set $group "dra" true) "drainsDra" true }}
{{- end }}
{{- $_ := set $group "watchPods" (or $values.plugin.watchPods ($values.ranking).enabled false) }}
{{- set $group "api" (or $group.watchPods $group.follows $group.dra (not (empty $group.prefixes))) | toJson }}
{{- end }}

{{/*
Takes (list FILE RULES), for the parsed config of NVIDIA's plugin and the rules that it overrides. Gives, as JSON, a rule that
needs the same mounts, rights and sidecar as the file. It fails if a rule for NVIDIA's cards has a key that would be lost.
*/}}
{{- define "linkmap.nvidiaRule" -}}
{{- with (first .).Error }}{{ fail (print "nvidia: " .) }}{{ end }}
{{- /* NVIDIA's plugin takes these keys in any letter case. Ours reports a value of the wrong type. */}}
{{- $file := first . | toJson | lower | fromJson }}
{{- $flags := ternary $file.flags dict (kindIs "map" $file.flags) }}
{{- $rule := dict "source" "nvidia" }}
{{- if has $flags.migstrategy (list "single" "mixed") }}{{ $_ := set $rule "partitions" $flags.migstrategy }}{{ end }}
{{- if contains "\"cdi-cri\"" (toJson $flags.plugin) }}{{ $rule = merge $rule (dict "cdi" true "cdi-kind" "nvidia.com/gpu") }}{{ end }}
{{- if contains "0" (toJson $file.imex) }}{{ $_ := set $rule "imex" true }}{{ end }}
{{- if eq (get $file "fabric-check" | toString) "false" }}{{ $_ := set $rule "fabric-check" false }}{{ end }}
{{- range $overridden := last . }}
  {{- range $key, $value := . }}
    {{- if and (eq $overridden.source "nvidia") (ne (toJson $value) (get $rule $key | toJson)) }}
      {{- fail (printf "nvidia: the file overrides `sources`, whose `%s` would be lost; say the same in the file (docs/migration.md), or remove that key" $key) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if regexMatch `"name":"(nvidia.com/)?gpu"` (toJson $file.sharing) }}{{ $_ := set $rule "isTimeSliced" true }}{{ end }}
{{- toJson $rule }}
{{- end }}

{{/*
Takes (list RULES RULE), and gives, as JSON, the sidecar's flags that keep the cards of every rule with RULE's source and file.
An entry can name a card in three ways, so only the sidecar can tell which cards two lists have in common.
*/}}
{{- define "linkmap.cardFlags" -}}
{{- $flags := list }}
{{- $keepsAll := false }}
{{- range first . }}
  {{- if and (eq .source (last $).source) (eq (.file | default "") ((last $).file | default "")) }}
    {{- if not (or .only .except) }}
      {{- $keepsAll = true }}
    {{- else if $flags }}
      {{- $flags = append $flags (print "--also=" (pick . "only" "except" | toJson)) }}
    {{- else }}
      {{- with .only }}{{ $flags = append $flags (print "--only=" (join "," .)) }}{{ end }}
      {{- with .except }}{{ $flags = append $flags (print "--except=" (join "," .)) }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- ternary list $flags $keepsAll | toJson }}
{{- end }}
