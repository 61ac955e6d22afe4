//! Defines the command line.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Parser, Subcommand};
use linkmap::{history::Histories, host::Host, model::Access, state::StateDir};
use linkmap_daemon::flags::{Common, go_switches};

use crate::{clock::Clock, inventory::worker::ScanOptions};

/// Offers a node's devices to the kubelet, and hands out the best-linked ones.
#[derive(Clone, Debug, Parser)]
#[command(version, mut_args = go_switches)]
pub struct Args {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// What to offer; SIGHUP reloads it [default: Intel's, NVIDIA's and Cambricon's cards, whole]
    #[arg(long, value_name = "FILE", global = true)]
    pub config: Option<PathBuf>,
    /// The directory of kubelet.sock
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet/device-plugins", global = true)]
    pub plugin_dir: PathBuf,
    /// Where the kubelet looks for DRA drivers [default: plugins_registry, beside the plugin directory]
    #[arg(long, value_name = "DIR", global = true)]
    pub registry_dir: Option<PathBuf>,
    /// Where the container runtime reads CDI specs
    #[arg(long, value_name = "DIR", default_value = "/var/run/cdi", global = true)]
    pub cdi_dir: PathBuf,
    /// Where the host's /sys, /dev and sharing runtimes are looked up
    #[arg(long, value_name = "DIR", default_value = "/", global = true)]
    pub root: PathBuf,
    /// NFD's directory, whose .linkmap/ holds the sidecar's snapshots and what must outlive a restart
    #[arg(long, value_name = "DIR", default_value = linkmap::labels::file::FEATURES_DIR, global = true)]
    pub features_dir: PathBuf,
    /// Watch the pods of the node NODE_NAME, publish the labels of free cards, and send Events
    #[arg(long)]
    pub watch_pods: bool,
    /// The longest that the labels of free cards outlive the pod watch
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u64).range(4..=86_400))]
    pub expiry: u64,
    /// Write the labels to a file named after this node group, so that other groups' plugins can share the node
    #[arg(long, value_name = "NAME", value_parser = group_name)]
    pub node_group: Option<String>,
    /// The kubelet's PodResources socket [default: in pod-resources, beside the plugin directory]
    #[arg(long, value_name = "FILE")]
    pod_resources_socket: Option<PathBuf>,
    /// Take time shares from this manager, and write Gemini's files
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    pub manager: Option<String>,
    /// For smarter-device-manager's nvidia-gpu keyword: pass the control nodes too
    #[arg(long, global = true)]
    pub pass_device_specs: bool,
    /// How long a call to a driver may take before it counts as hung. Tests shorten it
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration, hide = true)]
    driver_timeout: Duration,
    /// How many times as fast the waits for a rescan, a clean-up or the kubelet pass. Tests raise it
    #[arg(long, default_value = "1", hide = true)]
    clock_speed: std::num::NonZeroU32,

    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone, Debug, Subcommand)]
pub enum Command {
    /// List what would be offered and what would be skipped, and change nothing
    Check {
        /// Replay the directory of a capture, in place of this node
        #[arg(long, value_name = "DIR")]
        from: Option<PathBuf>,
        /// Print JSON instead of text
        #[arg(long)]
        json: bool,
    },
    /// List each card with its health, links, shares and holders
    Status {
        /// Print JSON instead of text
        #[arg(long)]
        json: bool,
    },
    /// Offer a card to no new pod, until it is uncordoned. The pods that hold it keep running
    Cordon {
        /// The card's PCI address, or any id that a command, metric or Event gives it
        id: String,
        /// Why the card is out of service, for `status` to show
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Offer a cordoned card again
    Uncordon {
        /// The card's PCI address, or any id that a command, metric or Event gives it
        id: String,
    },
    /// Explain which devices a request would get
    Pick(Pick),
    /// Compare the cards that linkmap sees with those of nvidia-smi, amd-smi and xpu-smi, and change nothing
    Verify {
        /// Print JSON instead of text
        #[arg(long)]
        json: bool,
    },
    /// Write an archive for a bug report, with all that linkmap reads of this node, and change nothing
    Capture(CaptureArgs),
    /// Make the plugin and the sidecar forget the faults and links of a card that was rewired or removed on purpose
    Forget {
        /// The card's PCI address, or any id that a command, metric or Event gives it
        card: String,
    },
    /// Remove what linkmap has left on the node NODE_NAME, once it is uninstalled. Every directory is looked up under --root
    CleanUp,
    /// Wait until the pods of a Helm release are ready. This is what `helm test` runs
    TestRelease(TestRelease),
}

#[derive(Clone, Debug, clap::Args)]
pub struct CaptureArgs {
    /// The archive
    #[arg(long, default_value = "linkmap-capture.tar.gz")]
    pub file: PathBuf,
    /// Print the files as JSON, for `kubectl linkmap capture`, which asks the sidecars itself
    #[arg(long, hide = true)]
    pub for_kubectl: bool,
    /// Flags for linkmap-sidecar, such as the --url of xpumanager
    #[arg(last = true)]
    pub sidecar_flags: Vec<String>,
}

#[derive(Clone, Debug, clap::Args)]
pub struct TestRelease {
    /// The release's namespace
    #[arg(long)]
    pub namespace: String,
    /// A DaemonSet of the release; it can be repeated
    #[arg(long, value_name = "NAME")]
    pub daemon_set: Vec<String>,
    /// A Deployment of the release; it can be repeated
    #[arg(long, value_name = "NAME")]
    pub deployment: Vec<String>,
    /// How long to wait
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    pub timeout: u64,
}

#[derive(Clone, Debug, clap::Args)]
pub struct Pick {
    /// A topology file, a saved /metrics body, or what `nvidia-smi topo -m`, `xpu-smi topology -m` or `show --json` prints [default: this node's cards]
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// Which of this node's resources, if it has several. --from ignores it
    #[arg(long, value_name = "NAME")]
    pub resource: Option<String>,
    /// How many devices are wanted, or how many units of a shared resource
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..))]
    pub size: u32,
    /// The free devices, or ID=UNITS for one that is partly free [default: all healthy ones]
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    pub free: Option<Vec<String>>,
    /// Devices that the set must include
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    pub must: Vec<String>,
    /// Choose as `links: require` does, and say if that would refuse the pod
    #[arg(long)]
    pub require_links: bool,
    /// Print JSON instead of text
    #[arg(long)]
    pub json: bool,
}

impl Args {
    /// Says whether the command, in the plugin's pod, takes the running plugin's flags as its defaults.
    ///
    /// `verify` does not. Where NVIDIA's driver runs in a container, the cards' nodes are not under `--root`.
    /// `clean-up` does not either. It would look for the plugin's socket under `--root`, and miss it.
    pub fn uses_service_flags(&self) -> bool {
        !matches!(self.command, None | Some(Command::Verify { .. } | Command::CleanUp))
    }

    pub fn scan_options(&self) -> anyhow::Result<ScanOptions> {
        let access = if self.command.is_none() { Access::ReadWrite } else { Access::ReadOnly };
        let state = StateDir::new(&self.features_dir, access);
        Ok(ScanOptions {
            host: Host { pass_device_specs: self.pass_device_specs, ..Host::new(&self.root)? },
            histories: Histories::in_files(&state, "plugin"),
            state,
            cdi_dir: self.cdi_dir.clone(),
            clock: Clock(self.clock_speed),
            is_serving: self.command.is_none(),
            driver_timeout: self.driver_timeout,
            changed: Default::default(),
            large_watches: Default::default(),
        })
    }

    pub fn pod_resources_socket(&self) -> PathBuf {
        self.pod_resources_socket
            .clone()
            .unwrap_or_else(|| self.kubelet_dir().join("pod-resources/kubelet.sock"))
    }

    /// Returns the directory in which the kubelet looks for DRA drivers.
    pub fn registry_dir(&self) -> PathBuf {
        self.registry_dir.clone().unwrap_or_else(|| self.kubelet_dir().join("plugins_registry"))
    }

    fn kubelet_dir(&self) -> &Path {
        self.plugin_dir.parent().unwrap_or(&self.plugin_dir)
    }
}

fn group_name(text: &str) -> Result<String, String> {
    let is_name = linkmap::labels::is_name(text) && !text.is_empty();
    is_name
        .then(|| text.to_owned())
        .ok_or("expected up to 63 letters, digits and dashes, such as nvidia".into())
}

fn host_and_port(text: &str) -> Result<String, String> {
    let is_whole =
        text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    is_whole.then(|| text.to_owned()).ok_or("expected HOST:PORT, such as linkmap-manager:9797".into())
}
