//! Implements `kubectl linkmap nodes`, which reads only Nodes.

mod jobs;
mod row;

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::{Itertools, chain};
use linkmap::report::printable_json;
use serde::Serialize;
use serde_json::json;

use self::{
    jobs::Jobs,
    row::{Missing, Node, Row},
};
use crate::{
    args::NodesFormat,
    kubectl::{Kubectl, List, with_remedy},
    output::table,
};

/// The table has the widths of these sizes, and the summary counts their jobs.
const SIZES: [usize; 3] = [2, 4, 8];
/// A note names this many of its nodes.
const MAX_NAMED: usize = 3;

/// Counts the jobs that could start on one source's cards.
#[derive(Serialize)]
struct Room<'a> {
    source: &'a str,
    /// Has an entry for each size. It is missing if no node says what is free.
    jobs: Option<BTreeMap<usize, Jobs>>,
}

pub fn run(kubectl: &Kubectl, selector: Option<&str>, format: Option<NodesFormat>) -> Result<String> {
    // The API server then answers from its cache.
    let query = [("resourceVersion", "0"), ("labelSelector", selector.unwrap_or_default())];
    let List::<Node> { mut items } =
        kubectl.get("/api/v1/nodes", &query).map_err(|error| with_remedy(error, "list nodes"))?;
    items.sort_by(|a, b| a.name().cmp(b.name()));
    let rows = items.iter().flat_map(Node::rows).collect_vec();
    let rooms = rooms(&rows);
    let notes = if rows.is_empty() { vec![explain_absence(&items, selector)] } else { notes(&rows) };
    if format == Some(NodesFormat::Json) {
        return Ok(printable_json(&json!({"nodes": rows, "could_start": rooms, "notes": notes}))?);
    }
    let listing = (!rows.is_empty()).then(|| to_table(&rows, format.is_some()) + "\n");
    let notes = notes.iter().map(|note| format!("{note}\n"));
    Ok(chain!(listing, notes, rooms.iter().filter_map(Room::to_line)).collect())
}

fn rooms<'a>(rows: &[Row<'a>]) -> Vec<Room<'a>> {
    let room = |source| {
        let known = rows.iter().filter(|row| row.source == source && row.free.is_some()).collect_vec();
        let open = || known.iter().filter(|row| row.takes_pods());
        let jobs = SIZES.map(|size| (size, open().map(|row| Jobs::on(row, size)).sum()));
        Room { source, jobs: (!known.is_empty()).then(|| jobs.into()) }
    };
    rows.iter().map(|row| row.source).sorted().dedup().map(room).collect()
}

impl Room<'_> {
    fn to_line(&self) -> Option<String> {
        let mut counts = self.jobs.as_ref()?.iter();
        let (size, first) = counts.next()?;
        let noun = if first.at_least == 1 && first.at_most == 1 { "job" } else { "jobs" };
        let others = counts.map(|(size, jobs)| format!(", {jobs} of {size}")).join("");
        Some(format!("Could start now on {}: {first} {noun} of {size} linked cards{others}\n", self.source))
    }
}

fn notes(rows: &[Row]) -> Vec<String> {
    let note = |missing: Missing| {
        let nodes =
            rows.iter().filter(|row| row.missing == Some(missing)).map(|row| row.node).dedup().collect_vec();
        let more = nodes.len().checked_sub(MAX_NAMED).filter(|&more| more > 0);
        let more = more.map(|more| format!(" and {more} more")).unwrap_or_default();
        let names = nodes.iter().take(MAX_NAMED).join(", ");
        (!nodes.is_empty()).then(|| format!("On {names}{more}: {}", missing.remedy()))
    };
    Missing::ALL.into_iter().filter_map(note).collect()
}

fn explain_absence(nodes: &[Node], selector: Option<&str>) -> String {
    match selector {
        Some(selector) if nodes.is_empty() => format!("No node matches {selector}."),
        _ if nodes.iter().any(Node::has_nfd) => {
            format!("No node has cards, or {}", Missing::Linkmap.remedy())
        }
        _ => format!("No node has cards, or {}", Missing::Nfd.remedy()),
    }
}

fn to_table(rows: &[Row], is_wide: bool) -> String {
    fn cell(value: Option<impl ToString>) -> String {
        value.map_or("-".into(), |value| value.to_string())
    }
    let headings = chain!(
        ["NODE", "STATUS", "SOURCE", "MODEL", "FREE"].map(String::from),
        SIZES.map(|size| format!("WIDTH-{size}")),
        ["FAULTS", "CORDONED"].map(String::from),
        ["MESH", "FREE-MESH", "MEMORY", "CLIQUE"].map(String::from).into_iter().filter(|_| is_wide),
    );
    let cells = |row: &Row| {
        let free = format!("{}/{}", cell(row.free), cell(row.count));
        let faults = row.degraded.map(|is_degraded| if is_degraded { "degraded" } else { "none" });
        let memory = row.memory_mib.map(|mib| format!("{mib}Mi"));
        let more = [cell(row.mesh_size), cell(row.free_mesh_size), cell(memory), cell(row.clique)];
        let cells = chain!(
            [row.node.into(), row.status.clone(), row.source.into(), cell(row.model), free],
            SIZES.map(|size| cell(row.free_widths.get(&size))),
            [cell(faults), cell(row.cordoned)],
            more.into_iter().filter(|_| is_wide),
        );
        cells.collect()
    };
    table(chain([headings.collect()], rows.iter().map(cells)))
}
