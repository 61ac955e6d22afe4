//! Reads the columns of network cards, and names each GPU's nearest.

use anyhow::Result;
use itertools::Itertools;
use regex::Regex;

use super::text::{Cell, Table};
use crate::model::nearest_devices;

/// Newer tools number the columns and add a legend, and older ones head them with the devices' names.
const HEADING: &str = "NIC[0-9]+|MLX[0-9]_(BOND_)?[0-9]+";
const LEGEND: &str = r"(?i)\b(NIC[0-9]+)\**:[^\S\r\n]*([a-z][a-z0-9_.-]*[a-z0-9])";
/// `PXB` and `PIX` share this many levels or more, and stay below the host bridge.
const SWITCH: u8 = 3;
/// No node has more, even with its virtual functions.
const MAX_COLUMNS: usize = 512;

/// Names the nearest devices for each row of a whole table, with the names in the legend of `text`. It returns `None`
/// if the rows do not fit the headings of the network cards.
pub fn read(table: &Table, text: &str) -> Result<Option<Vec<Vec<String>>>> {
    let Table { columns, rows, rest, .. } = table;
    let headings =
        Regex::new(HEADING)?.find_iter(rest).map(|heading| heading.as_str()).take(MAX_COLUMNS).collect_vec();
    if headings.is_empty() {
        return Ok(Some(Vec::new()));
    }
    if rows.iter().any(|row| row.cells.len() != columns.len() + headings.len()) {
        return Ok(None);
    }
    let legend = Regex::new(LEGEND)?;
    let legend = legend
        .captures_iter(text)
        .map(|entry| (entry[1].to_uppercase(), entry[2].to_owned()))
        .take(MAX_COLUMNS)
        .collect_vec();
    let name = |heading: &str| match legend.iter().find(|(column, _)| column == heading) {
        Some((_, name)) => name.clone(),
        None if heading.starts_with("NIC") => heading.to_owned(),
        None => heading.to_lowercase(),
    };
    let nearness = |row: usize, device: usize| match rows[row].cells[columns.len() + device] {
        Cell::Shares(levels @ SWITCH..) => Some(levels),
        _ => None,
    };
    let nearest = nearest_devices(rows.len(), headings.len(), nearness);
    Ok(Some(nearest.iter().map(|devices| devices.iter().map(|&at| name(headings[at])).collect()).collect()))
}
