//! Implements `linkmap-plugin verify`, which compares what linkmap sees of the cards with what their vendor's
//! tool sees.

mod amd_smi;
mod compare;
mod nvidia_smi;
mod tool;
mod xpu_smi;

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use itertools::{Itertools, chain};
use linkmap::{
    config::{CommonSettings, Keys},
    model::PartitionStrategy,
    report::printable,
    source::{Rule, SOURCES, Scan},
};
use serde::Serialize;

use self::compare::Comparison;
pub use self::tool::Tools;
use crate::{
    args::Args,
    config::{Config, ConfigKind},
    inventory::worker::{self, ScanOptions, Worker},
};

const SCAN_DEADLINE: Duration = Duration::from_secs(60);

/// The result for one source.
#[derive(Serialize)]
pub struct Outcome {
    pub source: &'static str,
    tool: Option<&'static str>,
    /// Counts the cards that linkmap sees, as `links` does the links.
    pub cards: usize,
    links: usize,
    compared: bool,
    #[serde(flatten)]
    comparison: Comparison,
    /// Lists what linkmap's own scan had to say, which often explains a difference.
    warnings: Vec<String>,
    /// Says why the tool's output could not be had.
    pub error: Option<String>,
}

pub async fn run(args: &Args, as_json: bool) -> Result<()> {
    let config = Config::load(args.config.as_deref())?;
    let options = args.scan_options()?;
    let mut outcomes = Vec::new();
    let is_configured = config.kind != ConfigKind::Default;
    for rule in whole_cards(&config.rules, !is_configured) {
        outcomes.extend(verify(&rule, &options, is_configured, &mut Tools::default()).await?);
    }
    linkmap_daemon::process::print(&if as_json {
        format!("{:#}\n", serde_json::json!({"sources": outcomes}))
    } else {
        outcomes.iter().map(to_text).join("")
    })?;

    let errors = outcomes.iter().filter_map(|outcome| outcome.error.as_ref()).join("; ");
    ensure!(errors.is_empty(), "{errors}");
    let differing = outcomes.iter().filter(|outcome| !outcome.comparison.differences.is_empty());
    let tools = differing.filter_map(|outcome| outcome.tool).join(" and ");
    ensure!(tools.is_empty(), "linkmap differs from {tools}");
    ensure!(
        outcomes.iter().any(|outcome| outcome.compared && outcome.cards > 0),
        "nothing was compared; that needs a card that linkmap offers, and nvidia-smi, amd-smi or xpu-smi on the PATH"
    );
    Ok(())
}

/// Makes a rule for the whole cards of each vendor that has one of these `rules`, or of `every_vendor`. The tools list
/// whole cards, however a rule selects or shares them.
pub fn whole_cards(rules: &[Rule], every_vendor: bool) -> Vec<Rule> {
    let rule = |source| {
        let own = rules.iter().find(|rule| rule.common.source == source).cloned();
        let rule = own.or_else(|| Rule::of_source(source, &mut Keys::default()).filter(|_| every_vendor))?;
        let common = CommonSettings { partitions: PartitionStrategy::Skip, ..CommonSettings::new(source) };
        Some(Rule { common, ..rule })
    };
    SOURCES.iter().copied().filter(|source| source.works_without_keys).filter_map(rule).collect()
}

async fn scan(rule: &Rule, options: &ScanOptions) -> Result<Scan> {
    let state = worker::first_scans(&[Worker::start(rule, options)?], SCAN_DEADLINE).await.remove(0);
    let mut scan = Scan {
        outage: state.outage(),
        ..state.scans.last_good.map(Arc::unwrap_or_clone).unwrap_or_default()
    };
    scan.resources.retain(|resource| resource.is_exclusive());
    Ok(scan)
}

/// Compares one source's scan with its tool. It returns nothing for a vendor that has neither cards nor
/// its tool on the node, unless that vendor is configured.
pub async fn verify(
    rule: &Rule,
    options: &ScanOptions,
    is_configured: bool,
    tools: &mut Tools,
) -> Result<Option<Outcome>> {
    let (source, scan) = (rule.common.source.name, scan(rule, options).await?);
    // Many nodes have the tools of a vendor whose driver they lack.
    if scan.outage.is_some() && !is_configured && !rule.common.source.is_default {
        return Ok(None);
    }
    let snapshot = options.histories.of(source).snapshot.path(source);
    let (tool, expected) = match source {
        "intel" => (Some(xpu_smi::TOOL), xpu_smi::read(tools, &options.host, &snapshot).await),
        "nvidia" => (Some(nvidia_smi::TOOL), nvidia_smi::read(tools).await),
        "amd" => (Some(amd_smi::TOOL), amd_smi::read(tools, &options.host).await),
        _ => (None, Err(anyhow::anyhow!("no tool is known for these cards"))),
    };
    let topology = scan.topology();
    let outage = scan.outage.as_ref().map(|outage| &outage.cause);
    let mut outcome = Outcome {
        source,
        tool,
        cards: topology.devices.len(),
        links: topology.links.len(),
        compared: expected.is_ok(),
        comparison: Comparison::default(),
        warnings: chain!(outage, &scan.missing_right, &scan.warnings).cloned().collect(),
        error: None,
    };
    match expected {
        Ok(expected) => outcome.comparison = compare::compare(&scan.resources, &expected),
        // A server with NVIDIA's cards often has Intel's integrated graphics too, and no xpu-smi.
        Err(error) if tool.is_none() || error.is::<tool::NotInstalled>() && !is_configured => {
            outcome.comparison.not_compared.push(error.to_string());
            return Ok((outcome.cards > 0 || is_configured).then_some(outcome));
        }
        Err(error) => outcome.error = Some(format!("{error:#}")),
    }
    Ok(Some(outcome))
}

pub fn to_text(outcome: &Outcome) -> String {
    let Outcome { source, cards, links, comparison, warnings, .. } = outcome;
    let verdict = match outcome.tool.filter(|_| outcome.compared) {
        Some(tool) if comparison.differences.is_empty() => format!("agrees with {tool}"),
        Some(tool) => format!("differs from {tool}"),
        None => "was not compared".into(),
    };
    let details = chain!(
        comparison.differences.iter().map(|text| format!("differs: {text}")),
        comparison.not_compared.iter().map(|text| format!("not compared: {text}")),
        warnings.iter().map(|text| format!("warning: {text}")),
    );
    let details = details.map(|line| format!("  {}\n", printable(&line))).join("");
    format!("{source} (cards: {cards}; links: {links}) {verdict}\n{details}")
}
