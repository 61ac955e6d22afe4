{{/*
The table of what rules need in the pods on a node. It takes a dict of the release's `host` values, the `sidecar`'s, and a `rule`.
"linkmap.entriesOf", below, says which entries a rule has. An entry has a part for the `plugin`, for the `sidecar`, or for `both`:

  privileged    true, to make the container privileged
  capabilities  the capabilities to add
  env           variables, by name
  flags         the sidecar's flags, by name
  mounts        host directories, by their path in the container. They are read-only unless `writable`,
                and are made on the host unless `mustExist`
*/}}
{{- define "linkmap.needs" -}}
{{- $features := "/etc/kubernetes/node-feature-discovery/features.d" }}
{{- $sys := dict "name" "sys" "path" (print .host.root "/sys" | clean) "mustExist" true | toJson }}
{{- $cnmon := .rule.cnmon | default "/" | dir }}

always:
  both:
    mounts:
      {{ $features }}: {name: features, path: {{ quote .host.featuresDir }}}
      # A pod's own /sys lacks the counters of RDMA devices.
      /host/sys: {{ $sys }}
  plugin:
    env:
      NODE_NAME: {valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      POD_NAME: {valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      # Otherwise glibc keeps each rule's freed memory apart, and a reload on a large /dev passes the limit.
      MALLOC_ARENA_MAX: {value: "1"}
    mounts:
      /var/lib/kubelet/device-plugins: {name: plugins, path: {{ quote .host.pluginDir }}, mustExist: true}
      /host/dev: {name: dev, path: {{ print .host.root "/dev" | clean | quote }}, mustExist: true}
  sidecar:
    flags: {root: /host}
    mounts:
      {{ $features }}: {writable: true}

# Under `api: none`, the plugin only reads the kubelet's checkpoint.
hands-out:
  plugin:
    mounts:
      /var/lib/kubelet/device-plugins: {writable: true}

source/intel:
  sidecar:
    flags: {url: {{ quote .sidecar.xpumanagerUrl }}}
    env:
      HOST_IP: {valueFrom: {fieldRef: {fieldPath: status.hostIP}}}

source/nvidia:
  both:
    env:
      NVIDIA_VISIBLE_DEVICES: {value: all}
      NVIDIA_DRIVER_CAPABILITIES: {value: utility}
  sidecar:
    flags: {source: nvidia}

source/cambricon:
  both:
    privileged: true
    mounts:
      /host/usr/local/neuware/lib64: {name: cndev, path: {{ quote .host.cndevDir }}}
      /host/usr/lib: {name: lib, path: /usr/lib, mustExist: true}
      /host/usr/lib64: {name: lib64, path: /usr/lib64}
      # A privileged container's own /dev is fixed at its start, and would never show a driver that is loaded later.
      /dev: {name: live-dev, path: /dev, mustExist: true, writable: true}
  sidecar:
    flags: {source: cambricon}

source/file:
  sidecar:
    flags: {from: {{ print "/etc/linkmap/" .rule.file | quote }}}

# Any other source, such as amd, finds its cards in sysfs.
source/*:
  sidecar:
    flags: {source: {{ quote .rule.source }}}

rdma:
  sidecar:
    flags: {rdma: true}

# Listing partitions takes access to their device nodes. NVIDIA's toolkit 1.18 to 1.20.0 ignores this variable, and from
# 1.18 it leaves out a MIG card that has no instance yet. So only a privileged container has all of those nodes.
partitions/nvidia:
  both:
    privileged: true
    env:
      NVIDIA_MIG_MONITOR_DEVICES: {value: all}

partitions/*:
  both:
    privileged: true

# The plugin offers a partition only once the vendor's CDI spec names it. The host may lack /etc/cdi, and be unable to make it.
vendor-specs:
  plugin:
    mounts:
      /host/etc: {name: etc, path: /etc, mustExist: true}
      /var/run/cdi: {name: cdi, path: {{ .host.cdiDir | default "/var/run/cdi" | quote }}}

cnmon:
  plugin:
    mounts:
      {{ print "/host" $cnmon | quote }}: {name: cnmon-{{ sha256sum $cnmon | trunc 8 }}, path: {{ quote $cnmon }}}

sriov:
  plugin:
    privileged: true
    mounts:
      /host/sys: {writable: true}

# DAC_OVERRIDE is for removing what other users' containers leave in their directories.
limit/hami:
  plugin:
    capabilities: {DAC_OVERRIDE: true}
    mounts:
      /host/usr/local/vgpu: {name: vgpu, path: /usr/local/vgpu, writable: true}
      /host/tmp/vgpulock: {name: vgpulock, path: /tmp/vgpulock, writable: true}

limit/vcuda:
  plugin:
    capabilities: {DAC_OVERRIDE: true}
    mounts:
      /host/etc/kube-gpu: {name: kube-gpu, path: /etc/kube-gpu, writable: true}

limit/split:
  plugin:
    mounts:
      /host/usr/bin: {name: bin, path: /usr/bin}

time-shares:
  plugin:
    mounts:
      /host/kubeshare: {name: kubeshare, path: /kubeshare, writable: true}

assigned-by:
  plugin:
    mounts:
      /var/lib/kubelet/pod-resources: {name: pod-resources, path: {{ quote .host.podResourcesDir }}, mustExist: true}

api/dra:
  plugin:
    mounts:
      /var/lib/kubelet/plugins_registry:
        {name: registry, path: {{ .host.registryDir | default (print .host.pluginDir "/../plugins_registry" | clean) | quote }}, mustExist: true, writable: true}
      /var/run/cdi: {name: cdi, path: {{ .host.cdiDir | default "/var/run/cdi" | quote }}, writable: true}

# A plugin that watches pods writes labels. It renames them from .linkmap into its parent, so both must be one mount.
pod-watch:
  plugin:
    mounts:
      {{ $features }}: {writable: true}

no-pod-watch:
  plugin:
    mounts:
      {{ $features }}/.linkmap: {name: state, path: {{ print .host.featuresDir "/.linkmap" | clean | quote }}, writable: true}
{{- end }}

{{/* Takes a rule, and names its entries in the table, as JSON. */}}
{{- define "linkmap.entriesOf" -}}
{{- $rule := . }}
{{- $share := $rule.share | default dict }}
{{- list
      (print "source/" $rule.source)
      (and $rule.rdma "rdma")
      (and (has $rule.partitions (list "single" "mixed")) (print "partitions/" $rule.source))
      (and (has $rule.partitions (list "single" "mixed")) (or $rule.cdi (get $rule "cdi-kind")) "vendor-specs")
      (and $rule.cnmon "cnmon")
      (and $share.sriov "sriov")
      (and $share.limit (print "limit/" $share.limit))
      (and (get $rule "assigned-by") "assigned-by")
      (and $rule.api (print "api/" $rule.api))
    | compact | toJson }}
{{- end }}

{{/*
Takes a dict of the `root` context, a `program`, the rules that it `serves`, and more `entries`.
Gives, as JSON, the sum of the program's parts of all those entries. Where two differ, the first rule wins.
*/}}
{{- define "linkmap.needsOf" -}}
{{- $sum := dict }}
{{- range $rule := .serves }}
  {{- $table := include "linkmap.needs" (dict "host" $.root.Values.host "sidecar" $.root.Values.sidecar "rule" $rule) | fromYaml }}
  {{- with $table.Error }}{{ fail (print "_needs.tpl: " .) }}{{ end }}
  {{- range concat (list "always") $.entries (include "linkmap.entriesOf" $rule | fromJsonArray) }}
    {{- $entry := get $table . | default (get $table (print (dir .) "/*")) | default dict }}
    {{- $sum = merge $sum ($entry.both | default dict) (get $entry $.program | default dict) }}
  {{- end }}
{{- end }}
{{- toJson $sum }}
{{- end }}
