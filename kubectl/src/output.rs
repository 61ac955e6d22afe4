//! Lays out tables, and writes to standard error.

use std::io::Write;

use comfy_table::{Table, presets};
use linkmap::report::printable_lines;

/// Lays out rows as `kubectl get` does.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt() + "\n"
}

/// Writes a message to standard error, as plain text.
pub fn tell(message: &str) {
    drop(std::io::stderr().write_all(printable_lines(message).as_bytes()));
}
