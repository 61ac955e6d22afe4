//! `linkmap-plugin verify`: what linkmap sees of the cards, against what their vendor's tool sees.

mod compare;
mod matrix;
mod nvidia_smi;
mod tool;
mod xpu_smi;

use std::{fmt::Write, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;

use self::compare::{Comparison, Expected};
use crate::{
    args::Args,
    config::{Config, Kind, Rule},
    host::Host,
    source::Scan,
    worker::{self, Worker},
};

const SCAN_DEADLINE: Duration = Duration::from_secs(60);

/// The result for one source.
#[derive(Serialize)]
struct Outcome {
    source: &'static str,
    tool: Option<&'static str>,
    /// How many cards and links linkmap sees.
    cards: usize,
    links: usize,
    compared: bool,
    #[serde(flatten)]
    comparison: Comparison,
    /// What linkmap's own scan had to say, which often explains a difference.
    warnings: Vec<String>,
    /// Why the tool's output could not be had.
    error: Option<String>,
}

pub async fn run(args: &Args, as_json: bool) -> Result<()> {
    let (config, host) = (Config::load(args.config.as_deref())?, Host::new(args)?);
    let mut outcomes = Vec::new();
    for source in Kind::VENDORS {
        let Some(rule) = config.rules.iter().find(|rule| rule.source == source) else { continue };
        // The tools list whole cards, however the rule selects or shares them.
        let scan = scan(&Rule { source, library: rule.library.clone(), ..Rule::default() }, &host).await?;
        outcomes.extend(verify(source, &scan, &host, !config.is_implicit).await);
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
        "nothing was compared; that needs a card that linkmap offers, and nvidia-smi or xpu-smi on the PATH"
    );
    Ok(())
}

async fn scan(rule: &Rule, host: &Host) -> Result<Scan> {
    let workers = [Arc::new(Worker::start(rule, host, &Arc::default())?)];
    worker::first_reports(&workers, SCAN_DEADLINE).await;
    let scan = workers[0].report().scan.map(Arc::unwrap_or_clone).unwrap_or_default();
    Ok(Scan { outage: workers[0].outage(), ..scan })
}

/// Gives nothing for a vendor that has neither cards nor its tool on the node, unless it is configured.
async fn verify(source: Kind, scan: &Scan, host: &Host, is_configured: bool) -> Option<Outcome> {
    let (tool, expected): (_, Result<Expected>) = match source {
        Kind::Intel => (Some(xpu_smi::TOOL), xpu_smi::read(host).await),
        Kind::Nvidia => (Some(nvidia_smi::TOOL), nvidia_smi::read().await),
        Kind::Cambricon | Kind::Dev | Kind::File => {
            (None, Err(anyhow::anyhow!("no tool is known for these cards")))
        }
    };
    let mut outcome = Outcome {
        source: source.name(),
        tool,
        cards: scan.pools.iter().map(|pool| pool.cards.len()).sum(),
        links: scan.pools.iter().map(|pool| pool.links.len()).sum(),
        compared: expected.is_ok(),
        comparison: Comparison::default(),
        warnings: scan.outage.iter().map(|outage| &outage.cause).chain(&scan.warnings).cloned().collect(),
        error: None,
    };
    match expected {
        Ok(expected) => outcome.comparison = compare::compare(&scan.pools, &expected),
        // A server with NVIDIA's cards often has Intel's integrated graphics too, and no xpu-smi.
        Err(error) if tool.is_none() || error.is::<tool::NotInstalled>() && !is_configured => {
            outcome.comparison.not_compared.push(error.to_string());
            return (outcome.cards > 0 || is_configured).then_some(outcome);
        }
        Err(error) => outcome.error = Some(format!("{error:#}")),
    }
    Some(outcome)
}

fn to_text(outcome: &Outcome) -> String {
    let Outcome { source, cards, links, comparison, warnings, .. } = outcome;
    let verdict = match outcome.tool.filter(|_| outcome.compared) {
        Some(tool) if comparison.differences.is_empty() => format!("agrees with {tool}"),
        Some(tool) => format!("differs from {tool}"),
        None => "was not compared".into(),
    };
    let mut text = format!("{source} (cards: {cards}; links: {links}) {verdict}\n");
    for (heading, lines) in [
        ("differs", &comparison.differences),
        ("not compared", &comparison.not_compared),
        ("warning", warnings),
    ] {
        for line in lines {
            let _ = writeln!(text, "  {heading}: {}", line.replace(char::is_control, " "));
        }
    }
    text
}
