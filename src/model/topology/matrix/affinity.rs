//! Reads each card's CPUs and NUMA node from the last columns of a matrix, which people often trim.

use itertools::Itertools;

use super::text::{Row, Table, is_affinity};

/// Maps the headings of those columns, without spaces, to what they hold. Each comes before any that it starts with.
const HEADINGS: [(&str, Column); 10] = [
    ("CPUAFFINITY", Column::Cpus),
    ("CPUCORES", Column::Cpus),
    ("CPUS", Column::Cpus),
    ("CPU", Column::Cpus),
    ("NUMAAFFINITY", Column::Numa),
    ("NUMANODE", Column::Numa),
    ("NUMAID", Column::Numa),
    ("NUMA", Column::Numa),
    ("GPUNUMAID", Column::OwnMemory),
    ("GPUNUMA", Column::OwnMemory),
];

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Cpus,
    Numa,
    /// It names the NUMA node of the card's own memory, which has no CPUs.
    OwnMemory,
}

/// Says what is close to the card of one row.
#[derive(Clone, Copy, Default)]
pub struct Affinity<'a> {
    pub cpus: Option<&'a str>,
    pub numa: Option<u32>,
    /// Is true if the row seems to have given its NUMA node, and that cannot be read.
    pub is_unread: bool,
}

/// The columns that the header names, and whether others follow them.
struct Header {
    columns: Vec<Column>,
    has_others: bool,
}

/// Returns the affinity of each row.
pub fn read<'a>(table: &Table<'a>) -> Vec<Affinity<'a>> {
    let header = Header::new(&table.rest);
    let values = |row: &Row<'a>| row.words.iter().copied().take_while(|word| is_affinity(word)).collect_vec();
    let all = table.rows.iter().map(values).collect_vec();
    // Cards with the same CPUs have the same NUMA node. If their values deny that, an earlier column is blank.
    let agree = |(a, b): (&Vec<&str>, &Vec<&str>)| a.first() != b.first() || a.get(1) == b.get(1);
    let lacks_last_column =
        all.iter().all(|row| row.len() < header.columns.len()) && all.iter().tuple_combinations().all(agree);
    let rows = all.into_iter().map(|row| header.align(row, lacks_last_column)).collect_vec();
    let get = |row: &Option<Vec<&'a str>>, column| {
        let at = header.columns.iter().position(|other| *other == column)?;
        row.as_ref()?.get(at).copied().filter(|value| *value != "N/A")
    };
    let ranges = rows.iter().filter_map(|row| first_range(get(row, Column::Numa)?)).unique().collect_vec();
    let affinity = |(row, aligned): (&Row<'a>, _)| {
        let range = get(aligned, Column::Numa).and_then(first_range);
        let numa = range.and_then(|range| node_of(range, &ranges));
        let is_in_doubt = get(aligned, Column::Numa).is_some() && numa.is_none() && ranges.len() != 1;
        // A list of several CPUs is known by its place, whatever follows it.
        let first = row.words.first().copied().filter(|word| is_affinity(word) && is_list(word));
        let cpus = first.filter(|_| header.columns.first() == Some(&Column::Cpus));
        Affinity { cpus, numa, is_unread: aligned.is_none() || is_in_doubt }
    };
    table.rows.iter().zip(&rows).map(affinity).collect()
}

impl Header {
    /// Reads the header's text after the GPUs. The names of network cards, which end in numbers, may come first.
    fn new(rest: &str) -> Self {
        let rest = rest.replace('_', "");
        let start = HEADINGS.iter().filter_map(|(heading, _)| rest.find(heading)).min().unwrap_or(0);
        let (before, mut text) = rest.split_at(start);
        let mut columns = Vec::new();
        while !before.ends_with(char::is_alphabetic)
            && let Some((heading, column)) = HEADINGS.iter().find(|(heading, _)| text.starts_with(heading))
        {
            columns.push(*column);
            text = &text[heading.len()..];
        }
        Self { columns, has_others: !text.is_empty() }
    }

    /// Puts a row's values under their columns, unless it is in doubt which of them is the NUMA node.
    fn align<'a>(&self, values: Vec<&'a str>, lacks_last_column: bool) -> Option<Vec<&'a str>> {
        let count = self.columns.len();
        if !self.columns.contains(&Column::Numa) {
            return values.iter().skip(count).all(|value| *value == "N/A").then_some(values);
        }
        let starts_with_cpus = self.columns.starts_with(&[Column::Cpus, Column::Numa]);
        match values[..] {
            _ if values.len() == count || values.len() > count && self.has_others => Some(values),
            [_, ..] if values.iter().all(|value| *value == "N/A") => Some(Vec::new()),
            // The CPUs are blank for a card that is close to none of those that the tool may run on.
            [node, "N/A"] if starts_with_cpus && count == 3 && !is_list(node) => Some(vec!["N/A", node]),
            [cpus, _] if starts_with_cpus && lacks_last_column && is_list(cpus) => Some(values),
            _ => None,
        }
    }
}

fn is_list(value: &str) -> bool {
    value.contains(['-', ','])
}

/// Returns the two ends of the first range in a list of nodes. On Grace systems, the later ones have only memory.
fn first_range(list: &str) -> Option<(u32, u32)> {
    let range = list.split(',').next()?;
    let (low, high) = range.split_once('-').unwrap_or((range, range));
    Some((low.parse::<u16>().ok()?.into(), high.parse::<u16>().ok()?.into()))
}

/// Returns the node that stands for a range. A range of several must set its cards apart from `all` the others.
fn node_of(range @ (low, high): (u32, u32), all: &[(u32, u32)]) -> Option<u32> {
    let is_apart = |other: &(u32, u32)| *other == range || other.1 < low || high < other.0;
    (low == high || all.len() > 1 && all.iter().all(is_apart)).then_some(low)
}
