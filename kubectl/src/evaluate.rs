//! Implements `kubectl linkmap evaluate`.

mod verdict;

use std::{path::Path, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::{Itertools, chain};
use linkmap::{
    input::file::{Format as FileFormat, InputFile},
    model::topology::file::TopologyFile,
    report::printable_json,
    source::{Source, intel},
};
use serde_json::json;

use self::verdict::{Outcomes, Verdict};
use crate::{
    args::{Evaluate, Format},
    output::{table, tell},
    simulation::{
        Chooser, Fleet, Outcome, Workload,
        choosers::{Counts, Manager, Plugin, Ranking},
    },
};

const USUAL_JOBS: [usize; 3] = [1, 2, 4];
const MAX_JOBS: usize = 100;
const LEGEND: &str = "\
The figures are for jobs of several cards. WIDTH-N is the mean width of a job of N cards: the fewest lanes whose loss
would split them. They come from a simulation of the links, and are no measured speed.
";

pub fn run(Evaluate { files, jobs, load, output }: &Evaluate) -> Result<String> {
    let (fleet, source) = read_fleet(files)?;
    let largest = fleet.machines.iter().map(|machine| machine.healthy.len()).max().unwrap_or(0);
    let sizes = match jobs {
        Some(sizes) => sizes.iter().map(|&size| size.into()).collect_vec(),
        None => USUAL_JOBS.into_iter().filter(|&size| size <= largest).collect(),
    };
    ensure!(sizes.len() <= MAX_JOBS, "--jobs is over the limit of {MAX_JOBS} sizes");
    if let Some(size) = sizes.iter().find(|&&size| size > largest) {
        bail!(
            "a job of {size} cards fits on no node, since the largest has {largest}; give the cards of one pod"
        );
    }
    let workload = Workload { sizes: &sizes, load: *load };
    let outcomes = sizes.iter().any(|&size| size > 1).then(|| simulate(&fleet, workload)).transpose()?;
    let verdict = Verdict::of(outcomes.as_ref(), source);

    let (nodes, cards) = (fleet.nodes.len(), fleet.cards());
    if *output == Some(Format::Json) {
        let all = json!({
            "nodes": nodes, "cards": cards, "jobs": sizes, "load": load, "with": outcomes,
            "worth_it": verdict.is_worth_it, "verdict": verdict.text,
        });
        return Ok(printable_json(&all)?);
    }
    let noun = if nodes == 1 { "node" } else { "nodes" };
    let heading = format!(
        "{nodes} {noun} with {cards} cards, {load}% in use by jobs of {} cards\n\n",
        sizes.iter().join(",")
    );
    let figures = outcomes.map(|outcomes| format!("{}\n{LEGEND}\n", to_table(&outcomes))).unwrap_or_default();
    let mut text = format!("{heading}{figures}{}\n", verdict.text);
    if jobs.is_none() && !verdict.is_worth_it && nodes > 1 && !sizes.contains(&largest) {
        text += &format!(
            "If some of your jobs take a whole node, try --jobs {},{largest}.\n",
            sizes.iter().join(",")
        );
    }
    if nodes == 1 {
        text += "Ranking needs several nodes. If you have more, give their number, as in FILE:20.\n";
    }
    Ok(text)
}

/// Reads the files, and returns the source of their cards if any names it.
fn read_fleet(files: &[String]) -> Result<(Fleet, Option<&'static str>)> {
    let (mut fleet, mut sources) = (Fleet::default(), Vec::new());
    for argument in files {
        let (path, count) = split_count(argument)?;
        let file = InputFile::open(path)?;
        let TopologyFile { mut topology, warnings } = file.topology()?;
        warnings.iter().for_each(|warning| tell(&format!("warning: {warning}")));
        for card in file.partitioned_cards(&topology)? {
            topology.devices[card].healthy = false;
        }
        fleet.add(topology, count).with_context(|| path.display().to_string())?;
        sources.extend(match file.format {
            FileFormat::Topology { source } => source,
            FileFormat::Matrix { source } => Some(source),
            FileFormat::Other => Some(intel::Settings::INFO.name),
        });
    }
    let sources = sources.into_iter().unique().collect_vec();
    ensure!(
        sources.len() < 2,
        "the files have cards of {}, and a job asks for one vendor's; evaluate each vendor's nodes by themselves",
        sources.join(" and ")
    );
    Ok((fleet, sources.first().copied()))
}

/// Splits `FILE[:COUNT]`. A file may have a colon in its name.
fn split_count(argument: &str) -> Result<(&Path, usize)> {
    let whole = Path::new(argument);
    let Some((path, count)) = argument.rsplit_once(':').filter(|_| !whole.exists()) else {
        return Ok((whole, 1));
    };
    let count = count.parse().ok().filter(|&count| count > 0);
    let count = count.with_context(|| {
        format!("{argument} is no file, and does not end in a number of nodes, as in FILE:20")
    })?;
    Ok((path.as_ref(), count))
}

fn simulate(fleet: &Fleet, workload: Workload) -> Result<Outcomes> {
    fn outcome(fleet: &Fleet, chooser: impl Chooser, workload: Workload) -> Result<Outcome> {
        Ok(fleet.outcome(fleet.simulate(chooser, workload)?.iter().flatten()))
    }
    thread::scope(|scope| {
        let threads = [
            scope.spawn(|| outcome(fleet, Counts, workload)),
            scope.spawn(|| outcome(fleet, Plugin, workload)),
            scope.spawn(|| outcome(fleet, Ranking::of_chart()?, workload)),
            scope.spawn(|| outcome(fleet, Manager::default(), workload)),
        ];
        let [counts, plugin, ranking, manager] =
            threads.map(|thread| thread.join().map_err(|_| anyhow!("the simulation has failed")).flatten());
        Ok(Outcomes { counts: counts?, plugin: plugin?, ranking: ranking?, manager: manager? })
    })
}

fn to_table(Outcomes { counts, plugin, ranking, manager }: &Outcomes) -> String {
    let percent = |share: Option<f64>| share.map_or("-".into(), |share| format!("{share:.1}%"));
    let headings = chain!(
        ["WITH".into()],
        counts.widths.keys().map(|size| format!("WIDTH-{size}")),
        ["OF THE BEST", "UNCONNECTED", "WAITED"].map(String::from)
    );
    let row = |(name, outcome): (&str, &Outcome)| {
        let shares =
            [outcome.percent_of_best, Some(outcome.percent_unconnected), Some(outcome.percent_waited)];
        chain!([name.into()], outcome.widths.values().map(|width| format!("{width:.1}")), shares.map(percent))
            .collect()
    };
    let rows =
        [("counts alone", counts), ("the plugin", plugin), ("ranking", ranking), ("the manager", manager)];
    table(chain([headings.collect()], rows.map(row)))
}
