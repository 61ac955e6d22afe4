# What to offer: the rules of the plugin's config (docs/config.md). Mounts, rights and sidecars
# follow from them. Each source gets one sidecar, set up by its first rule.
sources:
  - source: intel

# Several kinds of node in one release, instead of `sources`. deploy/values/fleet.yaml is an example.
# Each entry has a `name` and its own `sources`, and gets its own pods. It may set `nodeSelector`, `affinity`,
# `tolerations` and `runtimeClassName`, each of which replaces the value of that name below.
nodeGroups: []

# Offer eight imaginary devices as example.com/accel, instead of anything else. Works on any cluster.
demo: false

# Another plugin's config file, as YAML or as one string, instead of `sources` or `nodeGroups`. Give at most one.
# These are for smarter-device-manager, generic-device-plugin and NVIDIA's device plugin.
smarter: []
generic: null
nvidia: null

# Topology files by name, for rules with `source: file`.
files: {}

# Send every pod that asks for whole cards to the node with the best free links (docs/scheduling.md).
ranking:
  # Needs Kubernetes 1.36, or from 1.34 the feature gate MutatingAdmissionPolicy. Implies plugin.watchPods.
  enabled: false
  # Among about equal nodes, prefer the fullest, so that whole nodes stay free. The manager follows this too.
  pack: true
  # Turn off the scheduler's default spreading for ranked pods. It can outweigh the links for a Deployment's pods.
  overrideSpreading: false
  # Limits the ranking, and manager.adoptPods, to these namespaces. A pod opts out of both with the label linkmap/ranking: "off".
  namespaceSelector: {}

dra:
  # A rule with `api: dra` brings the DeviceClass linkmap, for whole cards of any vendor. Each entry here adds a class
  # for one resource, as in {name: tile, resource: gpu.intel.com/tile}. With `extendedResourceName`, pods that ask for
  # that extended resource get its devices, on clusters that have that feature.
  classes: []

image:
  repository: linkmap
  # Defaults to the chart's appVersion.
  tag: ""
  # As in sha256:0123... With a digest, the tag is only a comment.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

logFormat: text

# Objects are named after the release and the chart. The first replaces the chart's name there, and the second both.
nameOverride: ""
fullnameOverride: ""

# For the pods of all three programs.
podLabels: {}
podAnnotations: {}
priorityClassName: ""

# For the plugin and the sidecar.
nodeSelector: {}
affinity: {}
tolerations: []
# Their priority class, unless priorityClassName is set. A full node must not evict them, or keep them from starting.
nodePriorityClassName: system-node-critical
# Their DaemonSets' strategy. By default, a tenth of the nodes are upgraded at a time. maxSurge must be 0.
updateStrategy: {}
# NVIDIA's library reaches a pod through NVIDIA's runtime.
runtimeClassName: ""
# Where SELinux is enforced, a type that may use the kubelet's and NFD's directories, such as {type: spc_t}.
seLinuxOptions: {}

host:
  # The directory that holds the host's sys and dev.
  root: /
  featuresDir: /etc/kubernetes/node-feature-discovery/features.d
  pluginDir: /var/lib/kubelet/device-plugins
  podResourcesDir: /var/lib/kubelet/pod-resources
  # For rules with `api: dra`, and the second also for MIG with CDI. The first defaults to plugins_registry beside pluginDir.
  registryDir: ""
  cdiDir: /var/run/cdi
  # Where libcndev.so is looked for before /usr/lib/<arch>-linux-gnu and /usr/lib64.
  cndevDir: /usr/local/neuware/lib64

plugin:
  enabled: true
  # Publish the labels of free cards, name each card's holders, and send Events. Adds the rights to list and watch pods, and to create Events.
  watchPods: false
  # Where a rule has `assigned-by` or `api: dra`, confine what the plugin may write. Needs Kubernetes 1.30.
  admissionPolicy: true
  # Intel's monitoring resource opens every card, so only a pod that Pod Security's baseline would refuse may have it.
  # In these namespaces, any pod may.
  intelMonitoringNamespaces: []
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {cpu: 500m, memory: 256Mi}

sidecar:
  # Switch off where the sidecar runs in xpumanager's own pod.
  enabled: true
  # Where xpumanager answers. On IPv6 nodes, put $(HOST_IP) in brackets.
  xpumanagerUrl: http://$(HOST_IP):29999/metrics
  interval: 10
  # The longest that the labels of links and health outlive a good reading. Those of the hardware itself stay.
  expiry: 300
  # Also write the labels of NVIDIA's and AMD's own labellers.
  vendorLabels: false
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 5m, memory: 16Mi}
    limits: {cpu: 200m, memory: 128Mi}

manager:
  enabled: false
  # Give the manager every new pod that asks for a resource with `assigned-by: linkmap`, unless the pod names another
  # scheduler. Needs the same of the cluster as ranking.enabled.
  adoptPods: false
  # With more than one, another takes over when a pod fails or is upgraded. Time shares allow only one.
  replicas: 1
  # Serve KubeShare's protocol. A rule with `limit: gemini` implies it.
  timeShares: false
  nodeSelector: {}
  # By default, the replicas prefer different nodes.
  affinity: {}
  tolerations: []
  # Defaults to the priorityClassName above.
  priorityClassName: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {cpu: "1", memory: 1Gi}
  scheduler:
    # What pods give as their schedulerName.
    name: linkmap
    image:
      repository: registry.k8s.io/kube-scheduler
      # Defaults to the cluster's version.
      tag: ""
    resources:
      requests: {cpu: 100m, memory: 128Mi}
      limits: {cpu: "2", memory: 2Gi}

# Both need the Prometheus Operator. `labels` are for the selectors by which your Prometheus finds them.
monitoring:
  podMonitor: {enabled: false, labels: {}}
  prometheusRule: {enabled: false, labels: {}}

# Install nothing but pods that remove what linkmap has left on the nodes. deploy/clean-up uses this.
cleanUp: false
