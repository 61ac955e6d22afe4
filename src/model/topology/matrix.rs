//! Reads the matrix that `nvidia-smi topo -m` and `xpu-smi topology -m` print, also as people paste it. No I/O.

mod affinity;
mod rdma;
mod text;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use self::{
    affinity::Affinity,
    text::{Cell, Name, Row, Table},
};
use super::{DeviceInfo, Link, MAX_DEVICES, NUMA_GROUP, TileLink, Topology};
use crate::model::Graph;

/// No card up to Blackwell has more NVLinks.
const MAX_NVLINKS: u32 = 18;

/// Any of these words shows that a text is from `rocm-smi --showtopo` or `amd-smi topology`.
const AMD_WORDS: [&str; 7] =
    ["ROCM-SMI", "ROCM SYSTEM", "BETWEEN TWO GPUS", "AMD-SMI", "WEIGHT TABLE", "LINK TYPE TABLE", "XGMI"];

/// What a matrix says of a node.
#[derive(Debug, PartialEq, Eq)]
pub struct Matrix {
    /// Names the source that finds these cards.
    pub source: &'static str,
    /// Lists the tool's number for each device of the topology.
    pub numbers: Vec<u32>,
    pub topology: Topology,
    /// Lists the positions of the cards that seem to be in MIG mode.
    pub in_mig_mode: Vec<usize>,
    /// Names what is missing from the topology, and could change a pick or what a container gets.
    pub warnings: Vec<String>,
}

impl Matrix {
    /// Reads a text that must have a matrix.
    pub fn parse(text: &str) -> Result<Self> {
        Self::find(text)?.context("it has no matrix of GPUs")
    }

    /// Reads the matrix in a text, and returns nothing if the text shows no sign of one.
    pub fn find(pasted: &str) -> Result<Option<Self>> {
        let text = text::plain(pasted)?;
        let tables = text::tables(&text)?;
        ensure!(
            tables.iter().any(|table| table.marked_rows() > 0) || !text::has_rows(&text),
            "the matrix is not laid out as the tool prints it: each row must have the GPU's name and then a cell for \
             each GPU, with X for itself, and with spaces or bars between them"
        );
        let (usable, others): (Vec<_>, Vec<_>) =
            tables.into_iter().partition(|table| table.other_command.is_none());
        let (matrices, errors): (Vec<_>, Vec<_>) = usable
            .iter()
            .map(|table| {
                Self::from_table(table)
                    .map(|matrix| (matrix, table))
                    .map_err(|error| (table.marked_rows(), error))
            })
            .partition_result();
        // Beside a whole matrix, what has at most one row is a remark.
        if let Some((rows, error)) = errors.into_iter().max_by_key(|(rows, _)| *rows)
            && (rows > 1 || matrices.is_empty())
        {
            return Err(error);
        }
        let are_alike = matrices.iter().map(|(matrix, _)| &matrix.topology).all_equal();
        ensure!(are_alike, "it has {} matrices that differ; keep one", matrices.len());
        if matrices.is_empty() {
            if let Some(command) = others.first().and_then(|table| table.other_command) {
                bail!(
                    "this matrix is from `{command}`, which gives no link widths; use `nvidia-smi topo -m`"
                );
            }
            ensure!(
                !AMD_WORDS.iter().any(|word| text.contains(word)),
                "these are AMD's topology tables, which give no link widths, so linkmap cannot use them; \
                 run `linkmap-sidecar show --source amd` on that machine"
            );
        }
        let Some((mut matrix, table)) = matrices.into_iter().next() else { return Ok(None) };
        let Some(nearest) = rdma::read(table, pasted)? else {
            matrix.warnings.push(
                "the columns of the network cards cannot be read, so no GPU has an RDMA device; \
                 keep those columns whole, with their headings"
                    .into(),
            );
            return Ok(Some(matrix));
        };
        // A card of several tiles has a row for each.
        let firsts = nearest.into_iter().zip(&table.columns).dedup_by(|a, b| a.1.card == b.1.card);
        matrix.topology.devices.iter_mut().zip(firsts).for_each(|(card, (names, _))| card.rdma = names);
        Ok(Some(matrix))
    }

    /// Maps the numbers of two cards, the lower first, to the lanes between them.
    pub fn lanes(&self) -> BTreeMap<(u32, u32), u32> {
        let number = |id| self.topology.position(id).map(|at| self.numbers[at]);
        let links = self.topology.links.iter();
        links.filter_map(|link| Some(((number(&link.a)?, number(&link.b)?), link.lanes))).collect()
    }

    fn from_table(table: &Table) -> Result<Self> {
        check_whole(table)?;
        let Table { columns, rows, .. } = table;
        let is_intel =
            columns.iter().any(|name| name.tile.is_some()) || rows[0].cells[0] == Cell::Itself('S');
        let in_mig_mode = (0..rows.len()).filter(|&at| !is_intel && is_in_mig_mode(rows, at)).collect_vec();
        let mut links = BTreeMap::new();
        for ((at, a), (column, b)) in columns.iter().enumerate().tuple_combinations() {
            let (cell, mirrored) = (rows[at].cells[column], rows[column].cells[at]);
            let has_link = [cell, mirrored].iter().any(Cell::is_link);
            if has_link && [at, column].iter().any(|row| in_mig_mode.contains(row)) {
                continue;
            }
            ensure!(cell == mirrored, "the rows of {a} and {b} disagree on their link");
            if let Cell::Link(lanes @ 1..) = cell
                && a.card != b.card
            {
                let link = links.entry((a.card, b.card)).or_insert_with(|| Link::new(id(a), id(b), 0));
                link.lanes = link.lanes.saturating_add(lanes);
                link.tiles.extend(a.tile.zip(b.tile).map(|(a, b)| TileLink { a, b, lanes }));
            }
        }

        let affinities = affinity::read(table);
        let ancestors = pcie_ancestors(rows, &affinities);
        let cards = columns.iter().enumerate().dedup_by_with_count(|(_, a), (_, b)| a.card == b.card);
        let device = |(tiles, (at, name)): (usize, (usize, &Name))| DeviceInfo {
            numa: affinities[at].numa,
            pcie: ancestors[at].clone(),
            tiles: name.tile.map(|_| tiles as u32),
            ..DeviceInfo::new(id(name))
        };
        let mut topology = Topology {
            devices: cards.map(device).collect(),
            links: links.into_values().collect(),
            degraded: false,
        };
        topology.validate()?;
        if !is_intel {
            mark_switched(&mut topology);
        }

        let mut warnings = Vec::new();
        let names = |rows: &[usize]| rows.iter().map(|&at| columns[at]).join(", ");
        if !in_mig_mode.is_empty() {
            warnings.push(format!(
                "the row of {} denies the links that other rows give, as in MIG mode, so they do not count",
                names(&in_mig_mode)
            ));
        }
        let unread = affinities.iter().positions(|affinity| affinity.is_unread).collect_vec();
        if !unread.is_empty() && topology.devices.len() > 1 {
            warnings.push(format!(
                "the NUMA node of {} cannot be read, so a pick may differ from the plugin's; \
                 keep the columns CPU Affinity and NUMA Affinity whole, with their headings",
                names(&unread)
            ));
        }
        if is_intel && topology.links.is_empty() && topology.devices.len() > 1 {
            warnings
                .push("it shows no Xe Link, but xpu-smi 2 never does; for Max cards, use version 1".into());
        }
        let numbers = columns.iter().map(|name| name.card).dedup().collect();
        Ok(Self {
            source: if is_intel { "intel" } else { "nvidia" },
            numbers,
            topology,
            in_mig_mode,
            warnings,
        })
    }
}

/// Marks each mesh in which a card's links add up to more than it can have. The matrix shows a switch in no other way.
fn mark_switched(topology: &mut Topology) {
    let graph = Graph::new(topology);
    for group in graph.groups(&(0..graph.size()).collect_vec()) {
        let is_mesh = group.iter().tuple_combinations().all(|(&a, &b)| graph.lanes(a, b) > 0);
        let has_too_many = |&a: &usize| group.iter().map(|&b| graph.lanes(a, b)).sum::<u32>() > MAX_NVLINKS;
        let is_switched = group.len() > 2 && is_mesh && group.iter().any(has_too_many);
        group.iter().for_each(|&at| topology.devices[at].switched = is_switched);
    }
}

/// Says whether a card's own row has no link, though others give one to it. MIG mode turns only its own ports off.
fn is_in_mig_mode(rows: &[Row], at: usize) -> bool {
    // A shorter row may just have lost the cell of its link.
    let gives_link = |row: &Row| row.cells[at].is_link() && row.cells.len() == rows[at].cells.len();
    !rows[at].cells.iter().any(Cell::is_link) && rows.iter().any(gives_link)
}

/// Returns the id that the sidecar also gives xpumanager's card of that number.
fn id(name: &Name) -> String {
    format!("gpu{}", name.card)
}

/// Fails unless each column of a GPU has its row, and each row a cell for each of those columns.
fn check_whole(table @ Table { columns, rows, .. }: &Table) -> Result<()> {
    ensure!(!columns.is_empty(), "the matrix is cut: its header is missing");
    ensure!(columns.len() <= MAX_DEVICES, "it is over the limit of {MAX_DEVICES} cards or tiles");
    let mut tiles = columns.iter().dedup_by_with_count(|a, b| a.card == b.card).map(|(tiles, _)| tiles);
    ensure!(
        !table.rest.starts_with(['.', '\u{2026}']),
        "the matrix is cut: the ellipsis in its header may hide GPUs; if it does not, remove it there and in the rows"
    );
    ensure!(
        !table.has_gap() && (table.has_more_columns() || tiles.all_equal()),
        "the matrix is cut or wrapped: its header lacks some GPUs"
    );
    ensure!(columns.is_sorted_by(|a, b| a < b), "the header repeats a GPU, or has them out of order");
    if let Some(row) = rows.iter().find(|row| !columns.contains(&row.name)) {
        bail!("the matrix is cut or wrapped: the header lacks {}", row.name);
    }
    for (at, name) in columns.iter().enumerate() {
        // NVIDIA's tool numbers the cards that it sees from 0, also in a container.
        ensure!(name.tile.is_some() || name.card as usize == at, "the matrix is cut: it lacks GPU{at}");
        let row = rows.get(at).filter(|row| row.name == *name);
        let Row { cells, words, .. } =
            row.with_context(|| format!("the matrix is cut: the row of {name} is missing"))?;
        if cells.len() < columns.len() {
            if let Some(word) =
                words.first().filter(|word| word.starts_with(char::is_alphabetic) && **word != "N/A")
            {
                bail!("the row of {name} is cut, or {word:.20?} is no known kind of connection");
            }
            bail!("the row of {name} is cut or wrapped");
        }
        let others = &cells[columns.len()..];
        ensure!(
            !others.iter().any(Cell::is_link)
                && (table.has_more_columns()
                    || others.is_empty() && (words.is_empty() || !table.rest.is_empty())),
            "the matrix is cut: the row of {name} is longer than the header"
        );
        ensure!(
            cells.iter().positions(|cell| matches!(cell, Cell::Itself(_))).eq([at]),
            "the row of {name} does not mark just its own column; a cell may be missing"
        );
    }

    Ok(())
}

/// Lists each row's host bridge and switches, each named after the first card that shares it. Where the matrix
/// numbers no NUMA nodes, the cards that share one get an ancestor for that too.
fn pcie_ancestors(rows: &[Row], affinities: &[Affinity]) -> Vec<Vec<String>> {
    let skipped = usize::from(affinities.iter().all(|affinity| affinity.numa.is_some()));
    // If all cards have the same CPUs, as in many virtual machines, those say nothing.
    let do_cpus_differ = !affinities.iter().filter_map(|affinity| affinity.cpus).all_equal();
    let shares = |a: usize, b: usize, depth: u8| {
        let has_same_cpus = affinities[a].cpus.is_some() && affinities[a].cpus == affinities[b].cpus;
        depth == 1 && has_same_cpus && do_cpus_differ
            || [rows[a].cells[b], rows[b].cells[a]]
                .iter()
                .any(|cell| matches!(cell, Cell::Shares(common) if *common >= depth))
    };
    let kinds = [NUMA_GROUP, "host-bridge", "upper-switch", "switch"].into_iter().zip(1..).skip(skipped);
    let levels = kinds
        .map(|(kind, depth)| (kind, first_sharers(rows.len(), |a, b| shares(a, b, depth))))
        .collect_vec();
    let is_shared = levels.iter().any(|(_, firsts)| !firsts.iter().all_unique());
    let ancestors = |at: usize| {
        levels.iter().filter(|_| is_shared).map(|(kind, firsts)| format!("{kind}{}", firsts[at])).collect()
    };
    (0..rows.len()).map(ancestors).collect()
}

/// Returns, for each row, the first with which it `shares` something. A link hides what its two ends share, so that
/// is followed through other rows.
fn first_sharers(count: usize, shares: impl Fn(usize, usize) -> bool) -> Vec<usize> {
    let mut firsts = (0..count).collect_vec();
    for (a, b) in (0..count).tuple_combinations() {
        let (low, high) = (firsts[a].min(firsts[b]), firsts[a].max(firsts[b]));
        if low != high && shares(a, b) {
            firsts.iter_mut().filter(|first| **first == high).for_each(|first| *first = low);
        }
    }
    firsts
}

#[cfg(test)]
mod tests;
