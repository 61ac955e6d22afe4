use std::sync::Arc;

use itertools::Itertools;
use linkmap::{
    history::History,
    input::{
        failure::{Cause, Failure},
        xpum::{AGREEING_SCRAPES, LineFilter, ScrapeParser},
    },
};
use linkmap_tests::xpum::Node;

use super::*;

fn filter_lines(body: &[u8], chunk: usize) -> Result<LineFilter, Failure> {
    let mut filter = LineFilter::default();
    body.chunks(chunk).try_for_each(|chunk| filter.push(chunk))?;
    Ok(filter)
}

/// Returns what `--once` would conclude from an exporter that keeps giving this body.
fn read(body: impl AsRef<[u8]>) -> Result<Scraped, Failure> {
    let mut parser = ScrapeParser::default();
    (0..AGREEING_SCRAPES).map(|_| parser.accept(filter_lines(body.as_ref(), 4096))).last().unwrap()
}

fn labels_of(scraped: &Scraped) -> String {
    let flags = XeLinkFlags {
        lane_count: 4,
        label_namespace: "gpu.intel.com".into(),
        allow_subdeviceless_links: true,
    };
    labels::render(&Reading::from(scraped.clone()).labels("intel", &flags).unwrap().known)
}

fn row(labels: &str) -> String {
    let ends = r#"local_device_id="0",local_subdevice_id="0",remote_device_id="1",remote_subdevice_id="0""#;
    format!("xpum_topology_link{{{ends},{labels}}} 1.0")
}

#[test]
fn order_duplicates_direction_and_chunking_change_nothing() {
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..25 {
        let node = Node::random(&mut rng);
        let body = node.body();
        let expected = read(&body).unwrap();

        let mut lines: Vec<_> = body.lines().map(str::to_owned).collect();
        // Leave each link in one direction only.
        for &(a, b, lanes) in &node.links {
            let (from, to) = if rng.bool() { (a, b) } else { (b, a) };
            let at = lines.iter().position(|line| *line == node.row(from, to, lanes)).unwrap();
            lines[at] = node.row(from, to, 0);
        }
        for _ in 0..rng.usize(..20) {
            lines.push(rng.choice(&lines).unwrap().clone());
        }
        rng.shuffle(&mut lines);
        let text = format!("\u{feff}{}", lines.join(rng.choice(["\n", "\r\n", "\n\n  "]).unwrap()));

        let reading =
            ScrapeParser::default().accept(filter_lines(text.as_bytes(), rng.usize(1..600))).unwrap();
        assert_eq!(reading, expected);
        assert_eq!(labels_of(&reading), labels_of(&expected));
        expected.topology.validate().unwrap();
    }
}

#[test]
fn a_body_cut_anywhere_fails_or_reads_the_same() {
    let body = Node { port_status: vec![(1, 2)], ..Node::new(2, 1, &[((0, 0), (1, 0), 24)]) }.body();
    let whole = read(&body).unwrap();
    for end in (0..body.len()).filter(|end| end % 7 == 0 || body[..*end].ends_with('\n')) {
        if let Ok(reading) = ScrapeParser::default().accept(filter_lines(&body.as_bytes()[..end], 4096)) {
            assert_eq!(reading, whole, "cut at {end}");
        }
    }
}

#[test]
fn damaged_bodies_never_panic() {
    let mut rng = fastrand::Rng::with_seed(6);
    let body = Node::new(2, 1, &[((0, 0), (1, 0), 24)]).body();
    for _ in 0..150 {
        let mut bytes = body.clone().into_bytes();
        for _ in 0..rng.usize(1..6) {
            bytes[rng.usize(..body.len())] = *rng.choice(b"\"\\{},= \n9-\xff\0").unwrap();
        }
        if let Ok(reading) = read(bytes) {
            reading.topology.validate().unwrap();
            assert!(labels_of(&reading).contains("intel.count="));
        }
    }
}

#[test]
fn text_inside_a_label_value_stays_text() {
    for note in [r#"x,remote_device_id=7"#, r#"x} 42 y"#, r#"a\",lane_count=\"99"#, r#"ends with \\"#] {
        let reading = read(row(&format!(r#" lan_count="8", note="{note}""#))).unwrap();
        assert!(labels_of(&reading).starts_with("gpu.intel.com/xe-links=0.0-1.0\n"), "{note}");
        assert_eq!(reading.topology.links[0].lanes, 8, "{note}");
    }
}

#[test]
fn a_row_that_cannot_be_read_fails_the_reading() {
    let good = row(r#"lane_count="4""#);
    let bad = [
        row(r#"lane_count="4.0""#),
        good.replace("k{", "k {"),
        good.replace("} ", "}"),
        good.replace("1.0", "NaN"),
        good.replace("\"1\"", "\"-1\""),
    ];
    for bad in bad {
        assert_eq!(read(format!("{bad}\n{good}")).unwrap_err().cause, Cause::Malformed, "{bad}");
    }
}

#[test]
fn holes_are_believed_only_after_three_equal_scrapes_in_a_row() {
    let (first, second) = (row(r#"lane_count="4""#), row(r#"lane_count="8""#));
    let mut parser = ScrapeParser::default();
    let bodies = [&first, &first, &second, &second, "#nodata", &second, &second, &second, &second, &first];
    let believed = bodies.map(|body: &str| parser.accept(filter_lines(body.as_bytes(), 64)).is_ok());
    assert_eq!(believed, [false, false, false, false, false, false, false, true, true, false]);
}

#[test]
fn only_port_faults_and_uncorrectable_errors_degrade() {
    let node = Node::new(2, 2, &[]);
    let degraded = |node: Node| {
        read(node.body()).unwrap().topology.devices.iter().map(|card| card.degraded).collect::<Vec<_>>()
    };
    for (status, expected) in [(-1, false), (0, false), (1, true), (2, true), (3, false)] {
        assert_eq!(degraded(Node { port_status: vec![(1, status)], ..node.clone() }), [false, expected]);
    }
    assert_eq!(degraded(Node { uncorrectable: vec![0], ..node }), [true, false]);
}

#[test]
fn lost_rows_that_come_to_be_believed_take_no_fault_or_model_with_them() {
    let body = Node { port_status: vec![(0, 2)], ..Node::bridged_pairs() }.body();
    let mut parser = ScrapeParser::default();
    let whole = labels_of(&parser.accept(filter_lines(body.as_bytes(), 4096)).unwrap());
    for lost in ["xpum_xelink_port_status{", "local_device_id=\"3\""] {
        let rest = body.lines().filter(|line| !line.contains(lost)).collect::<Vec<_>>().join("\n");
        let believed =
            (0..AGREEING_SCRAPES).map(|_| parser.accept(filter_lines(rest.as_bytes(), 4096))).last().unwrap();
        assert_eq!(labels_of(&believed.unwrap()), whole, "{lost}");
    }
}

#[test]
fn no_single_scrape_with_something_missing_or_unreadable_changes_a_label() {
    let mut rng = fastrand::Rng::with_seed(15);
    let nodes = [
        Node::bridged_pairs(),
        Node { uncorrectable: vec![3], ..Node::bridged_pairs() },
        Node { port_status: vec![(3, 2)], ..Node::bridged_pairs() },
        Node { uncorrectable: vec![1], ..Node::planes(2, 4) },
    ];
    let labels = "dev_name pci_bdf lane_count local_on_subdevice local_device_id device_id type"
        .split(' ')
        .collect_vec();
    for node in nodes {
        let body = node.body();
        let mut parser = ScrapeParser::default();
        let mut labels_after = |body: &str| {
            parser.accept(filter_lines(body.as_bytes(), 4096)).map(|reading| labels_of(&reading))
        };
        let whole = labels_after(&body).unwrap();
        let last_card = format!("card{}\"", node.cards - 1);
        for _ in 0..60 {
            let part = rng
                .choice(["", "errors_total", "port_status", "topology_link", "} 1.0", "# TYPE", &last_card])
                .unwrap();
            let damage = rng.u8(..5);
            let label = rng.choice(&labels).unwrap();
            let odds = rng.choice([1, 1, 4]).unwrap();
            let damaged = body.lines().map(|line| {
                match (line.contains(part) && rng.u8(..odds) == 0).then_some(damage) {
                    None => line.to_owned(),
                    Some(0) => String::new(),
                    Some(1) => line.replace(&format!("{label}=\""), "other=\""),
                    Some(2) => line.replace(&format!("{label}=\""), &format!("{label}=\",")),
                    Some(kind) => format!(
                        "{} {}",
                        line.rsplit_once(' ').unwrap().0,
                        if kind == 3 { "NaN" } else { "-1.0" }
                    ),
                }
            });
            let damaged = damaged.collect_vec().join("\n");
            assert_eq!(labels_after(&damaged).unwrap_or(whole.clone()), whole, "{part} {damage} {label}");
            assert_eq!(labels_after(&body).unwrap(), whole, "after {part} {damage} {label}");
        }
        let infinite = "\nxpum_other_errors_total{type=\"uncorrectable\"} +Inf\n";
        for damaged in [body.replace("dev_name=\"", "dev_name=\"N/A\",other=\""), body.clone() + infinite] {
            assert_eq!(labels_after(&damaged).unwrap_or(whole.clone()), whole);
            assert_eq!(labels_after(&body).unwrap(), whole);
        }
    }
}

#[test]
fn a_card_that_leaves_no_row_is_believed_gone_after_three_scrapes_and_takes_no_fault_with_it() {
    let mut parser = ScrapeParser::default();
    let mut read = |node: Node| {
        let reading = parser.accept(filter_lines(node.body().as_bytes(), 4096)).ok()?;
        Some((reading.topology.devices.len(), reading.topology.is_degraded()))
    };
    assert_eq!(read(Node { uncorrectable: vec![2], ..Node::planes(3, 4) }), Some((3, true)));
    assert_eq!([(); 3].map(|()| read(Node::planes(2, 4))), [None, None, Some((2, true))]);
    assert_eq!(read(Node::planes(3, 4)), Some((3, false)));
}

#[test]
fn counters_whose_names_keep_changing_stop_adding_to_the_history() {
    let history = History::default();
    let mut parser = ScrapeParser::new(history.clone());
    for (scrape, expected) in [(0, 600), (1, 1200), (2, 1200)] {
        let row = |at| format!("\nxpum_s{scrape}_{at}_errors_total{{type=\"uncorrectable\"}} 1.0");
        let body = Node::bridged_pairs().body() + &(0..600).map(row).join("");
        parser.accept(filter_lines(body.as_bytes(), 4096)).unwrap();
        let faults =
            history.update(|known| known.cards.values().map(|card| card.findings.len()).sum::<usize>());
        assert_eq!(faults, expected);
    }
}

#[test]
fn the_rows_of_a_body_do_not_depend_on_those_of_the_last() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut last = Arc::default();
    for _ in 0..500 {
        let count = rng.usize(1..5);
        let row = |_| format!("xpum_topology_link{{}} {}\n", rng.choice(["1", "1", "1", "10"]).unwrap());
        let body: String = (0..count).map(row).collect();
        let mut filter = LineFilter::after(last);
        filter.push(body.as_bytes()).unwrap();
        last = filter.finish().unwrap();
        assert_eq!(*last, *body.as_bytes());
    }
}
