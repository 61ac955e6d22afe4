//! Finds the tables of GPUs in a pasted text, among prompts, legends and remarks.

use std::fmt;

use anyhow::{Result, ensure};
use regex::Regex;

/// This is many times what the largest matrix takes.
const MAX_ROWS: usize = 4096;

/// A paste keeps a colour code whole, loses its escape character, or spells that out.
const COLOUR_CODE: &str = r"(\x1b|\^\[|\\(x1b|033|e|u001b)|[\u{fffd}\u{241b}\u{2190}])?\[[0-9;]*m";

/// Each of these comes before any other that it starts with. `XL*` goes through another tile, and `MDF` stays on the card.
const CELLS: [(&str, Cell); 11] = [
    ("PIX", Cell::Pcie(3)),
    ("PXB", Cell::Pcie(2)),
    ("PHB", Cell::Pcie(1)),
    ("NODE", Cell::Other("NODE")),
    ("SYS", Cell::Other("SYS")),
    ("SOC", Cell::Other("SYS")),
    ("MDF", Cell::Other("MDF")),
    ("XL*", Cell::Other("XL*")),
    ("UNKNOWN", Cell::Other("UNKNOWN")),
    ("X", Cell::Itself('X')),
    ("S", Cell::Itself('S')),
];
/// These are the cells of `nvidia-smi topo -p2p`, which people often paste beside the matrix.
const PEER_ACCESS: [&str; 7] = ["OK", "NS", "CNS", "GNS", "TNS", "DR", "U"];

/// Names a row or a column: NVIDIA's `GPU3`, or Intel's `GPU 3/1`, which is a tile of that card.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Name {
    pub card: u32,
    pub tile: Option<u32>,
}

/// Says how two cards or tiles are connected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    Itself(char),
    /// Counts the lanes of a direct link.
    Link(u32),
    /// Counts their common PCIe ancestors: the host bridge, a switch above theirs, and their own switch.
    Pcie(u8),
    Other(&'static str),
}

/// Holds a header with the rows of GPUs that follow it. Either may be missing.
#[derive(Default)]
pub struct Table<'a> {
    pub columns: Vec<Name>,
    /// Is true if the header goes on after the GPUs, with network cards or affinities.
    pub has_more_columns: bool,
    pub rows: Vec<Row<'a>>,
    /// Names the command that printed it, if that is not one whose matrix has the links.
    pub other_command: Option<&'static str>,
    /// Holds the header's text after the GPUs.
    rest: &'a str,
}

pub struct Row<'a> {
    pub name: Name,
    pub cells: Vec<Cell>,
    /// Holds the first word that is no cell.
    pub next_word: Option<&'a str>,
    pub numa: Option<u32>,
}

/// Returns the text in upper case, with no colour codes, and with spaces for the bars between cells.
pub fn plain(text: &str) -> Result<String> {
    Ok(Regex::new(COLOUR_CODE)?.replace_all(text, "").replace('|', " ").to_ascii_uppercase())
}

/// Lists the tables of a [`plain`] text.
pub fn tables(text: &str) -> Result<Vec<Table<'_>>> {
    let (mut tables, mut command, mut lines) = (vec![Table::default()], None, 0);
    for line in text.split(['\n', '\r']) {
        if line.contains("NVIDIA-SMI TOPO") {
            command = line.contains("TOPO -MP").then_some("nvidia-smi topo -mp");
        }
        // Whatever comes before the first name is a prompt, a quotation mark or a log's prefix.
        let Some((name, rest)) = line.match_indices("GPU").find_map(|(at, _)| take_name(&line[at..])) else {
            continue;
        };
        let (cells, words) = take_cells(rest);
        let is_peer_access = words.first().is_some_and(|word| PEER_ACCESS.contains(word));
        if let Some(table) = tables.last_mut().filter(|_| !cells.is_empty()) {
            table.other_command = table.other_command.or(is_peer_access.then_some("nvidia-smi topo -p2p"));
            table.rows.push(Row { name, cells, next_word: words.first().copied(), numa: table.numa(&words) });
        } else if take_name(rest).is_some() || rest.contains("AFFINITY") && !rest.contains(':') {
            tables.push(Table::new(name, rest, command.take()));
        } else {
            continue;
        }
        lines += 1;
        ensure!(lines <= MAX_ROWS, "it is over the limit of {MAX_ROWS} rows");
    }
    // A remark can start like a header, and so can AMD's tables.
    tables.retain(|table| !table.rows.is_empty() || table.rest.contains("AFFINITY"));
    Ok(tables)
}

impl<'a> Table<'a> {
    fn new(first: Name, mut rest: &'a str, other_command: Option<&'static str>) -> Self {
        let mut columns = vec![first];
        while let Some((name, after)) = take_name(rest) {
            columns.push(name);
            rest = after;
        }
        Self { columns, has_more_columns: !rest.trim().is_empty(), rows: Vec::new(), other_command, rest }
    }

    /// Reads the NUMA node from the words after a row's cells, unless a blank or missing one leaves it in doubt.
    fn numa(&self, words: &[&str]) -> Option<u32> {
        let (_, after) = self.rest.split_once("NUMA AFFINITY")?;
        let expected = 2 + usize::from(after.contains("GPU NUMA ID"));
        words.get(1).filter(|_| words.len() == expected)?.parse::<u16>().ok().map(u32::from)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.tile {
            Some(tile) => write!(f, "GPU {}/{tile}", self.card),
            None => write!(f, "GPU{}", self.card),
        }
    }
}

fn take_name(text: &str) -> Option<(Name, &str)> {
    let (card, rest) = take_number(text.trim_start().strip_prefix("GPU")?.trim_start())?;
    let tile = rest.strip_prefix('/').and_then(take_number);
    Some((Name { card, tile: tile.map(|(tile, _)| tile) }, tile.map_or(rest, |(_, rest)| rest)))
}

fn take_number(text: &str) -> Option<(u32, &str)> {
    let (digits, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    Some((digits.parse().ok()?, rest))
}

/// Returns the cells at the start of a text, and the first few words after them.
fn take_cells(text: &str) -> (Vec<Cell>, Vec<&str>) {
    let (mut words, mut cells) = (text.split_whitespace().peekable(), Vec::new());
    while let Some(more) = words.peek().and_then(|word| cells_of(word)) {
        cells.extend(more);
        words.next();
    }
    (cells, words.take(4).collect())
}

/// Reads a word that is one cell, or several that a terminal has run together, as in `NODENODE`.
fn cells_of(mut word: &str) -> Option<Vec<Cell>> {
    let mut cells = Vec::new();
    while !word.is_empty() {
        let link = word.strip_prefix("NV").or(word.strip_prefix("XL")).and_then(take_number);
        let named = || CELLS.iter().find_map(|&(name, cell)| Some((cell, word.strip_prefix(name)?)));
        let (cell, rest) = link.map(|(lanes, rest)| (Cell::Link(lanes), rest)).or_else(named)?;
        cells.push(cell);
        word = rest;
    }
    Some(cells)
}
