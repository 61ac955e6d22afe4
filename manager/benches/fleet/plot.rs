//! Draws the chart in docs/performance.md.

use itertools::Itertools;

use crate::{CARDS, NODES, Outcome, PLOTTED_LOAD};

pub fn plot(bars: &[(&str, Outcome)]) -> String {
    let bar = |(row, (name, Outcome { lanes, waited })): (usize, &(&str, Outcome))| {
        let (y, colour) = (80 + 28 * row, if row == 0 { "#8593a3" } else { "#0b5cad" });
        let text = |x, text: &str| format!(r#"<text x="{x}" y="{}" text-anchor="end">{text}</text>"#, y + 15);
        let bar = |x, width: f64, share: f64, colour| {
            let filled = width * share / 100.0;
            format!(
                r##"<rect x="{x}" y="{y}" width="{width}" height="20" fill="#eef1f4"/><rect x="{x}" y="{y}" width="{filled:.0}" height="20" fill="{colour}"/>"##
            )
        };
        [
            text(166, name),
            bar(174, 260.0, *lanes, colour),
            text(482, &format!("{lanes:.1}%")),
            bar(504, 130.0, *waited, "#b45309"),
            text(678, &format!("{waited:.1}%")),
        ]
        .concat()
    };
    let height = 88 + 28 * bars.len();
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="692" height="{height}" font-family="sans-serif" font-size="13" fill="#1f2933">
<rect width="692" height="{height}" fill="#fff"/>
<text x="14" y="22" font-size="14" font-weight="bold">What multi-card jobs get</text>
<text x="14" y="41" fill="#52606d">Simulated: {NODES} mixed nodes of {CARDS} cards, {PLOTTED_LOAD}% in use</text>
<text x="174" y="70">Share of the best possible lanes</text><text x="504" y="70">Jobs that had to wait</text>
{}
</svg>
"##,
        bars.iter().enumerate().map(bar).join("\n")
    )
}
