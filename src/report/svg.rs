//! Draws the cards on a ring, grouped by NUMA node, with links as chords as thick as they are wide.

use std::f64::consts::{PI, TAU};

use itertools::Itertools;

use super::printable;
use crate::model::{DeviceInfo, Graph, Topology};

const CARD: (f64, f64) = (104.0, 46.0);
/// This is the distance between neighbours on the ring.
const PITCH: f64 = 132.0;
/// This is the width of the band behind the cards of a NUMA node.
const BAND: f64 = 120.0;
const MARGIN: f64 = 28.0;
const MIN_WIDTH: f64 = 520.0;
/// With more links than this, their widths are given in the legend only.
const MAX_NUMBERED_LINKS: usize = 16;
const MAX_LEGEND_WIDTHS: usize = 6;
const WIDTH_COLOURS: [&str; 4] = ["#0b5cad", "#2a9d8f", "#8e6bbf", "#8593a3"];
const NUMA_COLOURS: [&str; 4] = ["#e3eefb", "#e6f4e6", "#f3eafa", "#fbf3dc"];
const HOLDER_COLOURS: [&str; 6] = ["#ffe8a3", "#b9e6dc", "#d9c8f5", "#ffcfd8", "#c2dcff", "#d8ebb0"];
const LINE: f64 = 20.0;
const INK: &str = "#1f2933";
const DEGRADED: &str = "#d97706";
const UNHEALTHY: &str = "#c62828";

type Point = (f64, f64);

/// Says how one device is used.
#[derive(Clone, Default)]
pub struct Usage {
    /// Names the pods that hold it.
    pub holders: Vec<String>,
    pub is_cordoned: bool,
}

/// Draws the node. `usage` has an entry for each device, or none. A held card has the colour of its first holder.
pub fn draw(topology: &Topology, usage: &[Usage]) -> String {
    let graph = Graph::new(topology);
    let devices = &topology.devices;
    let order = (0..devices.len()).sorted_by_key(|&at| devices[at].numa).collect_vec();
    let ring = ring(order.len());
    let links = (0..order.len()).tuple_combinations().map(|(a, b)| (a, b, graph.lanes(order[a], order[b])));
    let links = links.filter(|link| link.2 > 0).sorted_by_key(|link| link.2).collect_vec();
    let widths =
        Widths { lanes: links.iter().rev().map(|link| link.2).dedup().collect(), links: links.len() };
    let at_place = |place: usize| &devices[order[place]];

    let mut parts = Vec::new();
    let nodes = (0..order.len()).chunk_by(|&place| at_place(place).numa);
    for ((node, places), colour) in nodes.into_iter().zip(NUMA_COLOURS.iter().cycle()) {
        let points = places.map(|place| ring[place]).collect_vec();
        parts.extend(node.map(|node| numa_band(node, &points, colour)));
    }
    for &(a, b, lanes) in &links {
        let is_dead = !at_place(a).healthy || !at_place(b).healthy;
        parts.push(widths.line(ring[a], ring[b], lanes, is_dead));
    }
    if links.len() <= MAX_NUMBERED_LINKS {
        for &(a, b, lanes) in &links {
            // Long chords cross in the middle, so their numbers sit nearer one end.
            let along = if b == a + 1 || b - a == order.len() - 1 { 0.5 } else { 0.33 };
            let ((x1, y1), (x2, y2)) = (ring[a], ring[b]);
            parts.push(lane_badge((x1 + (x2 - x1) * along, y1 + (y2 - y1) * along), lanes));
        }
    }
    let holders = usage.iter().flat_map(|usage| &usage.holders).unique();
    let holders = holders.zip(HOLDER_COLOURS.into_iter().cycle()).collect_vec();
    for (place, &at) in order.iter().enumerate() {
        let usage = usage.get(at).cloned().unwrap_or_default();
        let holder = holders.iter().find(|(name, _)| Some(*name) == usage.holders.first());
        parts.push(card(ring[place], &devices[at], &usage, holder.map_or("#fff", |(_, colour)| colour)));
    }

    let half_width = ring.iter().map(|(x, _)| x.abs()).fold(0.0, f64::max) + BAND / 2.0;
    let half_height = ring.iter().map(|(_, y)| y.abs()).fold(0.0, f64::max) + BAND / 2.0;
    let width = MIN_WIDTH.max(2.0 * (half_width + MARGIN));
    let bottom = half_height + 2.0 * MARGIN;
    let (left, top) = (-width / 2.0, -bottom);
    parts.push(text((0.0, top + MARGIN), 15, INK, &title(topology)));
    parts.push(widths.legend(bottom - MARGIN + 4.0));
    for (row, (name, colour)) in holders.iter().enumerate() {
        let held = devices.iter().zip(usage).filter(|(_, usage)| usage.holders.contains(name));
        let cards = held.map(|(device, _)| shorten(&device.id, 12)).collect_vec();
        parts.push(holder_line(bottom + LINE * row as f64, width, colour, name, &cards));
    }
    let height = bottom - top + if holders.is_empty() { 0.0 } else { LINE * (holders.len() + 1) as f64 };
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" \
         viewBox=\"{left:.0} {top:.0} {width:.0} {height:.0}\" font-family=\"sans-serif\" text-anchor=\"middle\">\n\
         <rect x=\"{left:.0}\" y=\"{top:.0}\" width=\"{width:.0}\" height=\"{height:.0}\" fill=\"#fff\"/>\n{}\n</svg>\n",
        parts.join("\n")
    )
}

/// Returns the point of each place on the ring. Places run down the left side and up the right.
fn ring(places: usize) -> Vec<Point> {
    let count = places as f64;
    let radius = if places < 2 { 0.0 } else { f64::max(130.0, 1.2 * PITCH / (2.0 * libm::sin(PI / count))) };
    let angles = (0..places).map(|place| TAU * (place as f64 + 0.5) / count);
    angles.map(|angle| (-radius * libm::sin(angle), -radius * libm::cos(angle))).collect()
}

/// Every width in the picture, widest first, and the number of links.
struct Widths {
    lanes: Vec<u32>,
    links: usize,
}

impl Widths {
    fn line(&self, (x1, y1): Point, (x2, y2): Point, lanes: u32, is_dead: bool) -> String {
        let rank = self.lanes.iter().position(|&width| width == lanes).unwrap_or(0);
        let thickest = if self.links > 40 { 4.0 } else { 9.0 };
        let thinning = if self.links > 100 { 3.0 } else { 1.0 };
        let thickness = f64::max(1.0, thickest * f64::from(lanes) / f64::from(self.lanes[0]) / thinning);
        let (colour, dashes) =
            if is_dead { (UNHEALTHY, "6 6") } else { (WIDTH_COLOURS[rank.min(3)], "none") };
        format!(
            r#"<line x1="{x1:.0}" y1="{y1:.0}" x2="{x2:.0}" y2="{y2:.0}" stroke="{colour}" stroke-width="{thickness:.1}" stroke-dasharray="{dashes}"/>"#
        )
    }

    fn legend(&self, y: f64) -> String {
        if self.lanes.is_empty() {
            return text((0.0, y + 4.0), 12, INK, "no links");
        }
        let shown = &self.lanes[..self.lanes.len().min(MAX_LEGEND_WIDTHS)];
        let entry = |(index, &lanes): (usize, &u32)| {
            let x = 86.0 * (index as f64 - shown.len() as f64 / 2.0);
            let name = if lanes == 1 { "1 lane".into() } else { format!("{lanes} lanes") };
            self.line((x, y), (x + 20.0, y), lanes, false) + &text((x + 51.0, y + 4.0), 12, INK, &name)
        };
        shown.iter().enumerate().map(entry).join("\n")
    }
}

fn title(topology: &Topology) -> String {
    let model =
        topology.devices.iter().map(|device| device.model.as_deref()).all_equal_value().ok().flatten();
    let fault = if topology.is_degraded() { " (degraded)" } else { "" };
    match (topology.devices.len(), model) {
        (count, Some(model)) => format!("{count} × {}{fault}", shorten(model, 40)),
        (1, None) => format!("1 device{fault}"),
        (count, None) => format!("{count} devices{fault}"),
    }
}

fn numa_band(node: u32, points: &[Point], colour: &str) -> String {
    let path = points.iter().chain(points.last()).map(|(x, y)| format!("{x:.0},{y:.0}")).join(" ");
    let band = format!(
        r#"<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{BAND}" stroke-linecap="round" stroke-linejoin="round"/>"#
    );
    let reach = |(_, y): &Point| y.abs() - y / 99.0;
    let (x, y) = points.iter().copied().max_by(|a, b| reach(a).total_cmp(&reach(b))).unwrap_or_default();
    band + &text((x, if y > 1.0 { y + 43.0 } else { y - 34.0 }), 12, "#52606d", &format!("NUMA {node}"))
}

fn lane_badge((x, y): Point, lanes: u32) -> String {
    let badge = format!(r##"<circle cx="{x:.0}" cy="{y:.0}" r="12" fill="#fff" stroke="#8593a3"/>"##);
    badge + &text((x, y + 4.0), 12, INK, &lanes.to_string())
}

fn card((x, y): Point, device: &DeviceInfo, usage: &Usage, fill: &str) -> String {
    let (colour, outline) = match (device.healthy, device.degraded) {
        (false, _) => (UNHEALTHY, 3),
        (true, true) => (DEGRADED, 3),
        (true, false) => (INK, 1),
    };
    let state = device.fault().into_iter().chain(usage.is_cordoned.then_some("cordoned")).map(String::from);
    let mut details = state.map(|state| (colour, state)).collect_vec();
    if details.is_empty() {
        details.extend(device.pci.map(|address| (colour, address.into())));
    }
    details.extend(match &usage.holders[..] {
        [] => None,
        [holder] => Some((INK, shorten(holder.rsplit('/').next().unwrap_or(holder), 15))),
        several => Some((INK, format!("{} pods", several.len()))),
    });

    let (width, height) = (CARD.0, CARD.1 + 13.0 * details.len().saturating_sub(1) as f64);
    let frame = format!(
        r##"<rect x="{:.0}" y="{:.0}" width="{width}" height="{height}" rx="6" fill="{fill}" stroke="{colour}" stroke-width="{outline}"/>"##,
        x - width / 2.0,
        y - height / 2.0
    );
    let first = if details.is_empty() { y + 5.0 } else { y - height / 2.0 + 20.0 };
    let line = |(row, (colour, detail)): (usize, &(&str, String))| {
        text((x, first + 17.0 + 13.0 * row as f64), 11, colour, detail)
    };
    frame
        + &text((x, first), 13, INK, &shorten(&device.id, 12))
        + &details.iter().enumerate().map(line).join("")
}

/// Draws one line of the list of holders, in a picture of this `width`.
fn holder_line(y: f64, width: f64, colour: &str, name: &str, cards: &[String]) -> String {
    let width = width - 2.0 * MARGIN;
    let band = format!(
        r#"<rect x="{:.0}" y="{y:.0}" width="{width:.0}" height="18" fill="{colour}"/>"#,
        -width / 2.0
    );
    let line = |cards: &str| format!("{} holds {cards}", shorten(name, 48));
    let listed = Some(line(&cards.join(", "))).filter(|line| line.chars().count() as f64 <= width / 7.0);
    let line = listed.unwrap_or_else(|| line(&format!("{} of the cards", cards.len())));
    band + &text((0.0, y + 13.0), 12, INK, &line)
}

fn text((x, y): Point, size: u32, colour: &str, content: &str) -> String {
    let content = printable(content);
    let content = html_escape::encode_text(&content);
    format!(r#"<text x="{x:.0}" y="{y:.0}" font-size="{size}" fill="{colour}">{content}</text>"#)
}

/// Keeps both ends, since ids often differ only in their last characters.
fn shorten(name: &str, most: usize) -> String {
    let all = name.chars().collect_vec();
    if all.len() <= most {
        return name.to_owned();
    }
    all[..most / 2].iter().chain(&['…']).chain(&all[all.len() - (most - 1) / 2..]).collect()
}
