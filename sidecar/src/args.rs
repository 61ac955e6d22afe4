//! Defines the command line: every flag of Intel's Go sidecar, and ours.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{
    ArgAction, Parser, Subcommand, ValueEnum,
    builder::{BoolishValueParser, OsStringValueParser, PossibleValuesParser, TypedValueParser},
};
use linkmap::{
    config::{CardEntry, CardFilter, CardLists},
    host::atomic_file::directory_of,
    labels::{self, file::FEATURES_DIR},
    model::SourceInfo,
    source::{self, SOURCES},
};
use linkmap_daemon::flags::{self, Common, go_switches, number};
use reqwest::Url;
use serde::{Deserialize, Serialize};

const XPUM_PORT: u16 = 29999;
const TEN_YEARS: u64 = 10 * 366 * 86_400;

/// Turns a node's accelerator links into Node Feature Discovery labels.
///
/// Flags take one dash or two. Switches are turned off with -flag=false.
#[derive(Clone, Debug, Parser)]
#[command(version, mut_args = go_switches)]
pub struct Args {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// Take one reading at once, leave the file, and exit
    #[arg(long)]
    pub once: bool,
    /// Time between readings
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = interval)]
    pub interval: Duration,
    /// Time before the first reading
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub startup_delay: Duration,
    /// The label file, or - to print the labels [default: in NFD's features.d]
    #[arg(long, value_name = "FILE", global = true)]
    pub dst_file_path: Option<PathBuf>,
    /// Files are staged in .linkmap/ under this directory [default: the label file's]
    #[arg(long, value_name = "DIR", value_parser = any_path())]
    tmp_dir_prefix: Option<PathBuf>,
    /// The longest that labels outlive the last good reading; 0 is for ever
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    pub expiry: Duration,
    /// NFD's directory. Tests move it
    #[arg(long = "features-dir", default_value = FEATURES_DIR, hide = true, global = true)]
    pub default_features_dir: PathBuf,
    /// What happens to the label file on SIGTERM or SIGINT
    #[arg(long, default_value = "remove", ignore_case = true)]
    pub on_exit: OnExit,

    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub xe_links: XeLinkFlags,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Source")]
pub struct Input {
    /// Whose cards to describe [default: intel]
    #[arg(long, value_parser = vendor(), ignore_case = true, global = true)]
    pub source: Option<&'static SourceInfo>,
    /// Read this instead of a live source: a saved /metrics body, a topology file, or what `nvidia-smi topo -m`, `xpu-smi topology -m` or `show --json` prints. `show` also replays the directory of a capture
    #[arg(long, value_name = "FILE", conflicts_with = "url", global = true)]
    pub from: Option<PathBuf>,
    /// Is true if `from` is the body in a capture, which then describes the node under `root`.
    #[arg(skip)]
    pub is_replay: bool,
    /// Count only these cards, each by its PCI address, its number in PCI order, or its UUID (not Intel's)
    #[arg(long, value_name = "CARD,...", value_delimiter = ',', value_parser = card_entry, global = true)]
    pub only: Option<Vec<CardEntry>>,
    /// Leave these cards out
    #[arg(long, value_name = "CARD,...", value_delimiter = ',', value_parser = card_entry, global = true)]
    pub except: Vec<CardEntry>,
    /// Also count the cards that another rule of the plugin keeps, as in {"only": [0, 1]}
    #[arg(long, value_name = "JSON", value_parser = card_lists, global = true)]
    pub also: Vec<CardLists>,
    /// Whether a card with partitions is left out or counted, as the plugin's key says [default: skip for nvidia]
    #[arg(long, value_name = "STRATEGY", value_parser = ["skip", "single", "mixed"], ignore_case = true, global = true)]
    pub partitions: Option<String>,
    /// Count a card as degraded while a port of its nearest RDMA device is down or flapping
    #[arg(long, global = true)]
    pub rdma: bool,
    /// Also write the labels of NVIDIA's or AMD's own labeller, such as nvidia.com/gpu.product
    #[arg(long, global = true)]
    pub vendor_labels: bool,
    /// xpumanager's port on 127.0.0.1
    #[arg(long, value_name = "PORT", default_value_t = XPUM_PORT, value_parser = port, global = true)]
    pub xpum_port: u16,
    /// Scrape this address instead of 127.0.0.1
    #[arg(long, value_parser = url, global = true)]
    pub url: Option<Url>,
    /// A file that holds user:password, read before each scrape
    #[arg(long, value_name = "FILE", global = true)]
    pub basic_auth_file: Option<PathBuf>,
    /// Use HTTPS without verifying the server
    #[arg(long, global = true)]
    pub use_https: bool,
    /// Use HTTPS and trust only this PEM file, read before each scrape
    #[arg(long, value_name = "FILE", value_parser = any_path(), global = true)]
    pub cert: Option<PathBuf>,
    /// The path of NVML or cndev [default: found as installed]
    #[arg(long, value_name = "FILE", global = true)]
    pub library: Option<PathBuf>,
    /// Where the host's /sys, and cndev under its /usr, are looked up
    #[arg(long, value_name = "DIR", default_value = "/", global = true)]
    pub root: PathBuf,
    /// NVIDIA's XIDs that leave a card healthy [default: those of application errors]
    #[arg(long, value_name = "XID,...", value_delimiter = ',', global = true)]
    pub ignore_xids: Option<Vec<u64>>,
    /// How long an NVIDIA card must be free of faults to count again
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds, global = true)]
    pub recover_after_seconds: Duration,
    /// Whether an NVIDIA card counts only once the fabric has registered it. Set to false in shared-switch mode
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true", global = true)]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true)]
    pub fabric_check: bool,
    /// How long a driver may take to answer. Waking eight GPUs takes several seconds. Tests shorten it
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration, hide = true, global = true)]
    pub driver_timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Intel's xe-links labels")]
pub struct XeLinkFlags {
    /// Leave out links with fewer lanes than this
    #[arg(long, value_name = "LANES", default_value = "4", value_parser = number::<u64>, global = true)]
    pub lane_count: u64,
    /// The part of the key before the slash
    #[arg(long, value_name = "DOMAIN", default_value = "gpu.intel.com", value_parser = namespace, global = true)]
    pub label_namespace: String,
    /// Include the links of cards that have no tiles, such as the Max 1100
    #[arg(long, global = true)]
    pub allow_subdeviceless_links: bool,
}

#[derive(Clone, Debug, Subcommand)]
pub enum Command {
    /// Print the link matrix and the labels, and write no label file
    Show {
        /// Also draw the cards and links into this file
        #[arg(long, value_name = "FILE")]
        svg: Option<PathBuf>,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
    },
    /// Make the sidecar and the plugin forget the faults and links of a card that was rewired or removed on purpose
    Forget {
        /// The card's PCI address, or any id that a command, metric or Event gives it
        card: String,
    },
    /// Print the sidecar's part of a capture, as JSON for `linkmap-plugin capture` and `kubectl linkmap capture`
    #[command(hide = true)]
    Capture,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum OnExit {
    Remove,
    Keep,
}

/// Says what a reading is to cover.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub cards: CardFilter,
    pub has_vendor_labels: bool,
}

impl Args {
    /// Says whether the command, in the sidecar's pod, takes the running sidecar's flags as its defaults. One that
    /// names a source of its own does not.
    pub fn uses_service_flags(&self) -> bool {
        let Input { source, from, url, xpum_port, .. } = &self.input;
        self.command.is_some()
            && source.is_none()
            && from.is_none()
            && url.is_none()
            && *xpum_port == XPUM_PORT
    }

    /// Says whether the labels are printed, and no file is written.
    pub fn prints_labels(&self) -> bool {
        self.dst_file_path.as_ref().is_some_and(|path| path == "-")
    }

    /// Returns the directory of the label file, or else NFD's.
    pub fn features_dir(&self) -> &Path {
        self.dst_file_path
            .as_deref()
            .filter(|_| !self.prints_labels())
            .map_or(&self.default_features_dir, directory_of)
    }

    pub fn tmp_dir_prefix(&self) -> Option<&Path> {
        given(&self.tmp_dir_prefix)
    }
}

impl Input {
    pub fn scope(&self) -> Scope {
        let lists = CardLists { only: self.only.clone(), except: self.except.clone() };
        let given = (lists != CardLists::default()).then_some(lists);
        let cards = CardFilter::any_of(given.into_iter().chain(self.also.clone()));
        Scope { cards, has_vendor_labels: self.vendor_labels }
    }

    pub fn cert(&self) -> Option<&Path> {
        given(&self.cert)
    }
}

/// Returns the path unless it is empty. To a Go program, an empty string is the same as no flag.
fn given(path: &Option<PathBuf>) -> Option<&Path> {
    path.as_deref().filter(|path| *path != "")
}

fn vendor() -> impl TypedValueParser<Value = &'static SourceInfo> {
    let names = SOURCES.iter().filter(|source| source.works_without_keys).map(|source| source.name);
    PossibleValuesParser::new(names)
        .try_map(|name| source::find(&name.to_lowercase()).ok_or("unknown source"))
}

fn card_entry(text: &str) -> anyhow::Result<CardEntry> {
    serde_json::Value::from(text).try_into()
}

fn card_lists(text: &str) -> serde_json::Result<CardLists> {
    serde_json::from_str(text)
}

fn any_path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().map(PathBuf::from)
}

fn seconds(text: &str) -> Result<Duration, String> {
    match flags::number(text)? {
        seconds @ ..=TEN_YEARS => Ok(Duration::from_secs(seconds)),
        _ => Err("over the limit of ten years".into()),
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(seconds(text)?).filter(|interval| !interval.is_zero()).ok_or("it must be at least 1".into())
}

fn port(text: &str) -> Result<u16, String> {
    number(text).ok().filter(|&port| port > 0).ok_or("expected a port from 1 to 65535".into())
}

fn namespace(text: &str) -> anyhow::Result<String> {
    labels::check_namespace(text).map(|()| text.to_owned())
}

fn url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or("expected a URL such as http://127.0.0.1:29999/metrics, with a host name in ASCII".into())
}
