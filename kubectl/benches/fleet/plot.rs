//! Draws the chart in docs/performance.md.

use itertools::Itertools;

use crate::{CARDS, NODES, PLOTTED_LOAD};

const WIDTH: usize = 820;
const ROW: usize = 26;
/// Lists each column's heading, where its bars start, how long they can be, and their colour.
const COLUMNS: [(&str, usize, usize, &str); 3] = [
    ("Share of the best possible width", 174, 220, "#0b5cad"),
    ("Cards unconnected", 464, 110, "#b42318"),
    ("Had to wait", 644, 110, "#b45309"),
];

/// A way of choosing, with its figure for each column.
type Row<'a> = (&'a str, [f64; 3]);

/// Draws a panel for each fleet, with a row for each way of choosing.
pub fn plot(panels: &[(&str, Vec<Row>)]) -> String {
    let mut lines = Vec::new();
    let mut y = 56;
    for (fleet, rows) in panels {
        let headings =
            COLUMNS.map(|(heading, x, ..)| format!(r#"<text x="{x}" y="{}">{heading}</text>"#, y + 18));
        lines.push(format!(
            r#"<text x="14" y="{}" font-weight="bold">{fleet}</text>{}"#,
            y + 18,
            headings.concat()
        ));
        for (name, outcome) in rows {
            y += ROW;
            lines.push(row(y, name, outcome));
        }
        y += ROW + 12;
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" font-family="sans-serif" font-size="13" fill="#1f2933">
<rect width="{WIDTH}" height="{y}" fill="#fff"/>
<text x="14" y="22" font-size="14" font-weight="bold">What multi-card jobs get</text>
<text x="14" y="41" fill="#52606d">Simulated: {NODES} nodes of {CARDS} cards, {PLOTTED_LOAD}% in use</text>
{}
</svg>
"##,
        lines.join("\n")
    )
}

fn row(y: usize, name: &str, figures: &[f64; 3]) -> String {
    let text = |x, text: &str| format!(r#"<text x="{x}" y="{}" text-anchor="end">{text}</text>"#, y + 15);
    let bar = |((_, x, length, colour), share): ((&str, usize, usize, &str), &f64)| {
        let filled = length as f64 * share / 100.0;
        format!(
            r##"<rect x="{x}" y="{y}" width="{length}" height="20" fill="#eef1f4"/><rect x="{x}" y="{y}" width="{filled:.0}" height="20" fill="{colour}"/>{}"##,
            text(x + length + 55, &format!("{share:.1}%"))
        )
    };
    text(166, name) + &COLUMNS.into_iter().zip(figures).map(bar).join("")
}
