//! Defines the command line.

use std::{ffi::OsString, path::PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Parser, Subcommand, ValueEnum};
use linkmap::labels::is_domain;

const HEADING: &str = "Flags that go to kubectl";
/// Lists kubectl's global flags that take a value, each with its short form and its help. Rare ones have no help.
const FLAGS: [(&str, Option<char>, &str); 19] = [
    ("kubeconfig", None, "The kubeconfig file"),
    ("context", None, "The kubeconfig's context"),
    ("cluster", None, "The kubeconfig's cluster"),
    ("user", None, "The kubeconfig's user"),
    ("server", Some('s'), "The address of the API server"),
    ("token", None, "A bearer token"),
    ("as", None, "The user to impersonate"),
    ("as-group", None, "A group to impersonate"),
    ("request-timeout", None, "How long to wait for each request"),
    ("as-uid", None, ""),
    ("as-user-extra", None, ""),
    ("cache-dir", None, ""),
    ("certificate-authority", None, ""),
    ("client-certificate", None, ""),
    ("client-key", None, ""),
    ("kuberc", None, ""),
    ("password", None, ""),
    ("tls-server-name", None, ""),
    ("username", None, ""),
];
const SWITCHES: [&str; 4] =
    ["disable-compression", "insecure-skip-tls-verify", "match-server-version", "warnings-as-errors"];

/// Shows a fleet's linked cards, takes cards out of service, and estimates what linkmap would gain.
#[derive(Parser)]
#[command(version, bin_name = "kubectl linkmap")]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    /// The namespace of linkmap's pods [default: any]
    #[arg(short, long, value_parser = name, global = true, help_heading = HEADING)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub kubectl: KubectlFlags,
}

#[derive(Subcommand)]
pub enum Command {
    /// List each node's cards, free links, faults and cordons, and the jobs that could start now
    Nodes {
        /// List only the nodes with these labels, as in pool=h100
        #[arg(short = 'l', long)]
        selector: Option<String>,
        #[arg(short, long, ignore_case = true)]
        output: Option<NodesFormat>,
    },
    /// List a node's cards with their health, links and holders
    Status {
        #[arg(value_parser = node)]
        node: String,
        #[arg(short, long, ignore_case = true)]
        output: Option<Format>,
        /// Also draw the cards, links and holders into this file
        #[arg(long, value_name = "FILE")]
        svg: Option<PathBuf>,
    },
    /// Offer a card to no new pod, until it is uncordoned. The pods that hold it keep running
    Cordon {
        #[arg(value_parser = node)]
        node: String,
        /// The card's PCI address, or any id that a command, metric or Event gives it
        card: String,
        /// Why the card is out of service, for `status` to show
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        reason: Option<String>,
    },
    /// Offer a cordoned card again
    Uncordon {
        #[arg(value_parser = node)]
        node: String,
        /// The card's PCI address, or any id that a command, metric or Event gives it
        card: String,
    },
    /// Forget the faults and links of a card that was rewired or removed on purpose
    Forget {
        #[arg(value_parser = node)]
        node: String,
        /// The card's PCI address, or any id that a command, metric or Event gives it
        card: String,
    },
    /// Simulate jobs on your machines, to see what linkmap would gain. This needs no cluster
    Evaluate(Evaluate),
    /// Write an archive for a bug report, with all that linkmap reads of a node
    Capture {
        #[arg(value_parser = node)]
        node: String,
        /// The archive [default: linkmap-capture-NODE.tar.gz]
        #[arg(long)]
        file: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct Evaluate {
    /// Each kind of node, and how many you have: the output of `nvidia-smi topo -m`, `xpu-smi topology -m` or
    /// `linkmap-sidecar show --json`, xpumanager's metrics, or a topology file
    #[arg(value_name = "FILE[:COUNT]", required = true)]
    pub files: Vec<String>,
    /// The cards that jobs ask for. Repeat a size to make it more common [default: 1,2,4]
    #[arg(long, value_name = "CARDS,...", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    pub jobs: Option<Vec<u16>>,
    /// The share of the cards that are in use
    #[arg(long, value_name = "PERCENT", default_value = "70", value_parser = percent)]
    pub load: usize,
    #[arg(short, long, ignore_case = true)]
    pub output: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum NodesFormat {
    Wide,
    Json,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Json,
}

/// The global flags of kubectl that were given, ready to be passed on.
pub struct KubectlFlags(pub Vec<OsString>);

impl clap::Args for KubectlFlags {
    fn augment_args(command: clap::Command) -> clap::Command {
        let flag = |name| {
            let flag = Arg::new(name).long(name).value_name("VALUE").global(true).help_heading(HEADING);
            flag.action(ArgAction::Append).value_parser(clap::value_parser!(OsString))
        };
        let switch = |name| flag(name).num_args(0..=1).require_equals(true).default_missing_value("true");
        command
            .args(FLAGS.map(|(name, short, help)| flag(name).short(short).help(help).hide(help.is_empty())))
            .args(SWITCHES.map(|name| switch(name).hide(true)))
            .arg(flag("v").short('v').help("The verbosity of kubectl's log"))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for KubectlFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |name: &'static str| {
            let values = matches.get_many::<OsString>(name).into_iter().flatten();
            values.map(move |value| [format!("--{name}=").as_ref(), value.as_os_str()].into_iter().collect())
        };
        let names = FLAGS.map(|(name, ..)| name).into_iter().chain(SWITCHES).chain(["v"]);
        Ok(Self(names.flat_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

fn name(text: &str) -> Result<String, &'static str> {
    is_domain(text)
        .then(|| text.into())
        .ok_or("expected a name of lower-case letters, digits, dashes and dots")
}

/// Takes a node's name, also as `kubectl get nodes -o name` prints it.
fn node(text: &str) -> Result<String, &'static str> {
    name(text.strip_prefix("node/").unwrap_or(text))
}

fn percent(text: &str) -> Result<usize, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok();
    percent
        .filter(|percent| (1..=100).contains(percent))
        .ok_or("expected a whole percentage from 1 to 100, such as 70")
}
