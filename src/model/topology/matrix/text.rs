//! Finds the tables of GPUs in a pasted text, among prompts, legends and remarks.

use std::fmt;

use anyhow::{Result, ensure};
use regex::Regex;

/// This and the next are several times what the largest matrix takes. A longer line is no part of one.
const MAX_ROWS: usize = 4096;
const MAX_LINE_BYTES: usize = 16 << 10;

/// A row has three words after its cells, and perhaps a remark.
const MAX_WORDS: usize = 8;
/// This is the end of the header as `nvidia-smi` prints it, without spaces.
const LAST_HEADINGS: &str = "CPUAFFINITYNUMAAFFINITYGPUNUMAID";

/// A paste keeps a colour code whole, loses its escape character, or spells that out.
const COLOUR_CODE: &str = r"(\x1b|\^\[|\\(x1b|033|e|u001b)|[\u{fffd}\u{241b}\u{2190}])?\[[0-9;]*m";

/// Each of these comes before any other that it starts with. `XL*` goes through another tile, and `MDF` stays on the card.
const CELLS: [(&str, Cell); 11] = [
    ("PIX", Cell::Shares(4)),
    ("PXB", Cell::Shares(3)),
    ("PHB", Cell::Shares(2)),
    ("NODE", Cell::Shares(1)),
    ("SYS", Cell::Shares(0)),
    ("SOC", Cell::Shares(0)),
    ("MDF", Cell::Other("MDF")),
    ("XL*", Cell::Other("XL*")),
    ("UNKNOWN", Cell::Other("UNKNOWN")),
    ("X", Cell::Itself('X')),
    ("S", Cell::Itself('S')),
];
/// These are the cells of `nvidia-smi topo -p2p`, which people often paste beside the matrix.
const PEER_ACCESS: [&str; 7] = ["OK", "NS", "CNS", "GNS", "TNS", "DR", "U"];

/// Names a row or a column: NVIDIA's `GPU3`, or Intel's `GPU 3/1`, which is a tile of that card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub struct Name {
    pub card: u32,
    pub tile: Option<u32>,
}

/// Says how two cards or tiles are connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Itself(char),
    /// Counts the lanes of a direct link.
    Link(u32),
    /// Counts how many of these they have in common: the NUMA node, the host bridge, a switch above theirs, and their own switch.
    Shares(u8),
    Other(&'static str),
}

/// A header with the rows of GPUs that follow it. Either may be missing.
#[derive(Default)]
pub struct Table<'a> {
    pub columns: Vec<Name>,
    pub rows: Vec<Row<'a>>,
    /// Names the command that printed it, if that is not one whose matrix has the links.
    pub other_command: Option<&'static str>,
    /// The header's text after the GPUs, without spaces, since a terminal may have wrapped it within a word.
    pub rest: String,
}

pub struct Row<'a> {
    pub name: Name,
    pub cells: Vec<Cell>,
    /// Lists the first few words after the cells.
    pub words: Vec<&'a str>,
}

/// Returns the text in upper case, with no colour codes, and with plain spaces for all that stands around cells.
pub fn plain(text: &str) -> Result<String> {
    let text = Regex::new(COLOUR_CODE)?.replace_all(text, "").replace("**", " ");
    // Editors put a space after each comma of a list, and a longer dash into a range.
    let text = Regex::new(r", +([0-9])")?.replace_all(&text, ",$1").replace('\u{2013}', "-");
    Ok(text.replace(['|', '`', '\u{a0}', '\u{2502}', '\u{2503}'], " ").to_ascii_uppercase())
}

/// Lists the tables of a [`plain`] text. A remark can look like a header or a row, so some may be none.
pub fn tables(text: &str) -> Result<Vec<Table<'_>>> {
    let mut tables = Vec::new();
    let mut table = Table::default();
    let mut command = None;
    let mut lines = 0;
    // Is true while the last line was the table's, and so may have been wrapped.
    let mut is_open = false;
    for line in
        text.split(['\n', '\r']).filter(|line| line.len() <= MAX_LINE_BYTES && !line.trim().is_empty())
    {
        lines += usize::from(is_open);
        ensure!(lines <= MAX_ROWS, "it is over the limit of {MAX_ROWS} rows");
        if is_open && table.take_wrapped(line) {
            continue;
        }
        let ends_word = |c: char| !c.is_alphanumeric() && c != '-' && c != '_';
        let has_word = |words: [&str; 2]| line.split(ends_word).any(|word| words.contains(&word));
        if line.contains("NVIDIA-SMI") && line.contains("TOPO") {
            let is_pcie_only = has_word(["-MP", "--MATRIX_PCI"]) && !has_word(["-M", "--MATRIX"]);
            command = is_pcie_only.then_some("nvidia-smi topo -mp");
        }
        // Whatever comes before the first name is a prompt, a quotation mark or a log's prefix.
        let mut names = line.match_indices("GPU").filter_map(|(at, _)| take_name(&line[at..]));
        let goes_on = |rest: &str| {
            take_name(rest).is_some()
                || starts_other_columns(rest)
                || rest.split_whitespace().next().and_then(cells_of).is_some()
        };
        let found = names.find(|(_, rest)| goes_on(rest));
        is_open = found.is_some();
        let Some((name, rest)) = found else { continue };
        let (cells, words) = take_cells(rest);
        if cells.is_empty() {
            tables.push(std::mem::replace(&mut table, Table::new(name, rest, command.take())));
        } else {
            // A row for which the header has no column shows that the header is cut. A shorter one is a remark.
            let count = table.columns.len();
            if table.rows.len() >= count && (table.columns.contains(&name) || cells.len() < count) {
                tables.push(std::mem::take(&mut table));
            }
            let is_peer_access = words.first().is_some_and(|word| PEER_ACCESS.contains(word));
            table.other_command = table.other_command.or(is_peer_access.then_some("nvidia-smi topo -p2p"));
            table.rows.push(Row { name, cells, words });
        }
    }
    tables.push(table);
    tables.retain(|table| table.marked_rows() > 0 || table.rest.contains("AFFINITY"));
    Ok(tables)
}

/// Says whether several lines name a GPU and one of its connections, in whatever layout.
pub fn has_rows(text: &str) -> bool {
    let is_row = |line: &&str| {
        let words = || line.split(|c: char| !c.is_alphanumeric());
        // Metrics, too, have the word "node" beside a GPU.
        let is_connection = |word| {
            word != "NODE" && matches!(cells_of(word).as_deref(), Some([Cell::Link(_) | Cell::Shares(_)]))
        };
        line.len() <= MAX_LINE_BYTES
            && words().any(|word| take_name(word).is_some())
            && words().any(is_connection)
    };
    text.lines().filter(is_row).nth(1).is_some()
}

/// Says whether a text starts like the columns that follow those of the GPUs.
fn starts_other_columns(text: &str) -> bool {
    ["CPU", "NUMA", "NIC", "MLX"].iter().any(|start| text.trim_start().starts_with(start))
}

impl<'a> Table<'a> {
    fn new(first: Name, rest: &str, other_command: Option<&'static str>) -> Self {
        let mut table = Self { columns: vec![first], other_command, ..Self::default() };
        table.extend_header(rest);
        table
    }

    fn extend_header(&mut self, mut text: &str) {
        while let Some((name, after)) = take_name(text).filter(|_| self.rest.is_empty()) {
            self.columns.push(name);
            text = after;
        }
        self.rest.extend(text.split_whitespace());
    }

    /// Takes in a line that continues the header or the last row, and says whether it does.
    fn take_wrapped(&mut self, line: &'a str) -> bool {
        let (cells, words) = take_cells(line);
        let is_cut = |row: &Row| row.cells.len() < self.columns.len() || self.has_more_columns();
        if self.rows.is_empty() && self.continues_header(line) {
            self.extend_header(line);
        } else if self.rows.last().is_some_and(is_cut)
            && words.iter().all(|word| is_affinity(word))
            && let Some(row) = self.rows.last_mut()
        {
            if row.words.is_empty() {
                row.cells.extend(cells);
                row.words = words;
            } else {
                row.words.extend(line.split_whitespace().take(MAX_WORDS));
            }
        } else {
            return false;
        }
        true
    }

    fn continues_header(&self, line: &str) -> bool {
        if let Some((name, rest)) = take_name(line) {
            let follows = |last: &Name| *last < name && last.tile.is_some() == name.tile.is_some();
            return self.rest.is_empty()
                && self.columns.last().is_some_and(follows)
                && take_cells(rest).0.is_empty();
        }
        let text: String = line.split_whitespace().collect();
        let has_no_gpu = !text.match_indices("GPU").any(|(at, _)| take_name(&text[at..]).is_some());
        let has_heading = ["AFFINITY", "NUMA", "NIC", "MLX"].iter().any(|word| text.contains(word));
        has_no_gpu && (has_heading || starts_other_columns(&text) || LAST_HEADINGS.contains(&text))
    }

    /// Counts the rows that mark their own column, as those of other tables and most remarks do not.
    pub fn marked_rows(&self) -> usize {
        self.rows.iter().filter(|row| row.cells.iter().any(|cell| matches!(cell, Cell::Itself(_)))).count()
    }

    /// Says whether the header goes on after the GPUs, with network cards or affinities.
    pub fn has_more_columns(&self) -> bool {
        starts_other_columns(&self.rest) || ["AFFINITY", "NUMA"].iter().any(|word| self.rest.contains(word))
    }

    /// Says whether the header shows that it had more GPUs, by a later name or a part of one.
    pub fn has_gap(&self) -> bool {
        let rest = &self.rest;
        let has_name = rest.match_indices("GPU").any(|(at, _)| take_name(&rest[at..]).is_some());
        let is_heading = rest.starts_with(char::is_alphabetic) && !"GPU".starts_with(rest);
        has_name || !(rest.is_empty() || is_heading || self.has_more_columns())
    }
}

/// Says whether a word can stand in a column of affinities, as `0-15,32-47` and `N/A` do.
pub fn is_affinity(word: &str) -> bool {
    word == "N/A"
        || word.chars().all(|c| c.is_ascii_digit() || ",-".contains(c)) && word.contains(char::is_numeric)
}

impl Cell {
    pub fn is_link(&self) -> bool {
        matches!(self, Self::Link(_))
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
    let mut words = text.split_whitespace().peekable();
    let mut cells = Vec::new();
    while let Some(more) = words.peek().and_then(|word| cells_of(word)) {
        cells.extend(more);
        words.next();
    }
    (cells, words.take(MAX_WORDS).collect())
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
