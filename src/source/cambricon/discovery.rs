//! Finds Cambricon's cards through libcndev, and follows their health.
//!
//! Its structs have grown between releases, and newer ones have `V2` calls in place of the old.
//! Known offsets have never moved, so fields are read by offset from an oversized buffer.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::cndev::{Call, Cndev, CndevError, Handle, PortCall};
use crate::{
    history::{Finding, Port},
    host::Host,
    model::{Address, DeviceInfo, MAX_DEVICES},
    source::tracker::{Checks, RawDevice, RawScan, SilentCard, check_id},
};

const LIBRARY: &str = "libcndev.so";
const DIRECTORIES: [&str; 4] =
    ["usr/local/neuware/lib64", "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64"];
const MAX_PORTS: i32 = 64;
const UUID_BYTES: usize = 37;
const DRIVER_RUNNING: u32 = 4;
const COMPUTE_PROHIBITED: u32 = 2;

/// The loaded library.
#[derive(Default)]
pub struct Discovery {
    cndev: Option<Cndev>,
    /// Each card's checks as of the last scan.
    checks: Vec<(Handle, Checks)>,
}

impl Discovery {
    /// Says whether any card's checks differ from those of the last scan.
    pub fn health_changed(&self) -> bool {
        let Some(cndev) = &self.cndev else { return false };
        self.checks.iter().any(|(card, was)| checks(cndev, *card) != *was)
    }

    pub fn query(&mut self, host: &Host, library: Option<&Path>) -> Result<RawScan> {
        self.checks.clear();
        // The library is dropped on failure, so that a driver that was still starting gets a fresh start.
        let cndev = self.cndev.take().map_or_else(|| open(host, library), Ok)?;
        let count = cndev.count().context("cndev cannot count the cards")?.min(MAX_DEVICES as u32);
        ensure!(count > 0, "cndev finds no cards; its driver may still be starting");
        let mut raw = RawScan::default();
        for slot in 0..count {
            match describe(&cndev, slot) {
                Ok((card, described)) => {
                    self.checks.push((card, described.checks.clone()));
                    raw.cards.push(described);
                }
                Err(error) => {
                    raw.warnings.push(format!("MLU {slot} does not answer: {error:#}"));
                    raw.silent.push(SilentCard { index: slot as usize, pci: None });
                }
            }
        }
        self.cndev = Some(cndev);
        Ok(raw)
    }
}

fn open(host: &Host, library: Option<&Path>) -> Result<Cndev> {
    let installed =
        || DIRECTORIES.iter().map(|directory| host.path(directory).join(LIBRARY)).find(|path| path.exists());
    let path = library.map(Path::to_owned).or_else(installed).unwrap_or(LIBRARY.into());
    let cndev = Cndev::load(&path)
        .map_err(|error| anyhow!("cannot load cndev: {error}; in a pod, mount it from the host, which the chart's host.cndevDir does"))?;
    cndev.init().context("Cambricon's driver is not ready")?;
    Ok(cndev)
}

fn describe(cndev: &Cndev, slot: u32) -> Result<(Handle, RawDevice)> {
    let card = cndev.handle(slot)?;
    let id = check_id(format!("MLU-{}", cndev.query(Call::UUID, card)?.text(4, UUID_BYTES)))?;
    let either = |(new, at_new), (old, at_old)| {
        let ask = |call, at: usize| cndev.query(call, card).map(|reply| (reply, at));
        ask(new, at_new).or_else(|_| ask(old, at_old)).ok()
    };
    let pci = either((Call::PCIE_V2, 12), (Call::PCIE, 16)).map(|(reply, at)| Address {
        domain: reply.u32(at),
        bus: reply.u32(at + 4),
        device: reply.u32(at + 8),
        function: reply.u32(at + 12),
    });
    let memory = either((Call::MEMORY_V2, 0), (Call::MEMORY, 8)).map(|(reply, at)| reply.u64(at));
    let numa = cndev.query(Call::NUMA, card).ok().map(|reply| reply.u32(4));
    let info = DeviceInfo {
        model: cndev.model(card),
        pci,
        numa: numa.filter(|&node| i32::try_from(node).is_ok()),
        memory_mib: memory.filter(|&mib| mib > 0 && i64::try_from(mib).is_ok()),
        ..DeviceInfo::new(id)
    };
    let ports = ports(cndev, card);
    let checks = checks(cndev, card);
    let may_have_links = ports.is_none();
    Ok((card, RawDevice { node_number: Some(slot), ports, may_have_links, checks, ..RawDevice::new(info) }))
}

fn ports(cndev: &Cndev, card: Handle) -> Option<Vec<Port>> {
    let port = |port| {
        let ask = |call| cndev.query_port(call, card, port).ok();
        let by_old_call = || Some(ask(PortCall::STATUS)?.u32(4));
        match ask(PortCall::STATUS_V2).map(|reply| reply.u32(0)).or_else(by_old_call)? {
            0 => Some(Port::Nowhere),
            _ => Some(Port::Id(format!("MLU-{}", ask(PortCall::REMOTE)?.text(48, UUID_BYTES)))),
        }
    };
    let count = Some(cndev.ports(card)).filter(|&count| count >= 0)?;
    Some((0..count.min(MAX_PORTS)).map(|number| port(number).unwrap_or(Port::Unknown)).collect())
}

/// Checks a card's health, for both the labels and the plugin. A change in the result prompts a scan.
fn checks(cndev: &Cndev, card: Handle) -> Checks {
    let mode = cndev.query(Call::COMPUTE_MODE, card).ok().map(|reply| reply.u32(4));
    let prohibited = Finding::Unhealthy("its compute mode is prohibited".into());
    let mode = mode.map(|mode| ("mode".into(), (mode == COMPUTE_PROHIBITED).then_some(prohibited)));
    [("health".into(), fault(cndev, card).map(Finding::Unhealthy))].into_iter().chain(mode).collect()
}

/// Says why a card is unhealthy. This call reaches the card, so its failure is a fault too.
fn fault(cndev: &Cndev, card: Handle) -> Option<String> {
    match cndev.query(Call::HEALTH, card) {
        // A library that cannot say gives no reason to withdraw every card.
        Err(CndevError::Missing(_)) => None,
        Err(error) => Some(error.to_string()),
        Ok(reply) if reply.u32(4) == 0 => Some("cndev reports it as faulty".into()),
        // The oldest libraries do not have this field, and leave it 0.
        Ok(reply) if ![0, DRIVER_RUNNING].contains(&reply.u32(12)) => {
            Some(format!("its driver is in state {}, not running", reply.u32(12)))
        }
        Ok(_) => None,
    }
}
