//! Degrades a card whose ports keep counting errors. No I/O.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;

use crate::history::{BootTime, Counter, Finding, KnownCard, PORTS, Port};

/// The counters are read this often.
pub const PORT_ERROR_PERIOD: Duration = Duration::from_secs(60);
/// A rise counts for this long.
const WINDOW: Duration = Duration::from_secs(600);
/// Rises that are closer than this count as one, as when several rules read the same card.
const ONE_RISE: Duration = Duration::from_secs(50);

/// Gives one counter of one port.
pub struct PortErrors {
    /// Names what is counted, in the plural.
    pub kind: &'static str,
    pub port: u32,
    pub count: u64,
    /// Says by how much it must grow from one reading to the next for that to be a rise.
    pub threshold: u64,
}

/// Takes in the counters that were read. Those of a port that is down do not rise, and the others stay as they are.
pub fn record(card: &mut KnownCard, counts: &[PortErrors], now: BootTime) {
    let is_first = card.port_errors.is_none();
    if is_first && counts.is_empty() {
        return;
    }
    let kinds = card.port_errors.get_or_insert_default();
    let is_down =
        |port: u32| card.ports.get(port as usize).is_none_or(|port| !port.works() && *port != Port::Unknown);
    let of_down_ports = kinds.values_mut().flatten().filter(|(port, _)| is_down(**port));
    of_down_ports.for_each(|(_, counter)| counter.rise(0, WINDOW, now));
    for &PortErrors { kind, port, count, threshold } in counts {
        let ports = kinds.entry(kind.into()).or_default();
        let counter = ports.entry(port).or_insert_with(|| Counter::new(if is_first { count } else { 0 }));
        let has_just_risen =
            counter.rises.last().is_some_and(|&until| until > now + (WINDOW - ONE_RISE).as_millis() as u64);
        let has_risen = counter.advance(count) >= threshold && !has_just_risen;
        counter.rise(has_risen.into(), WINDOW, now);
        ports.retain(|_, counter| *counter != Counter::default());
    }
    let finding = |(kind, ports): (&String, &BTreeMap<u32, Counter>)| {
        let faulty =
            ports.iter().filter(|(_, counter)| counter.since.is_some()).map(|(port, _)| port).collect_vec();
        let noun = if faulty.len() == 1 { "port" } else { "ports" };
        let cause = || format!("the {kind} of its {noun} {} keep rising", faulty.iter().join(","));
        (format!("{PORTS}/{kind}"), (!faulty.is_empty()).then(|| Finding::Degraded(cause())))
    };
    let findings = kinds.iter().map(finding).collect_vec();
    kinds.retain(|_, ports| !ports.is_empty());
    findings.into_iter().for_each(|(check, finding)| card.note(&check, finding));
}
