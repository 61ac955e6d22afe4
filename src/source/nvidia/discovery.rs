//! Finds NVIDIA's cards through NVML, and follows their health.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use nvml_wrapper::{EventSet, Nvml, enums::event::XidError, error::NvmlError};

use super::nvml::{self, MissingLibrary};
use crate::{
    host::Host,
    source::driver::{DriverScan, KnownDevices, LONGEST_OUTAGE, RawScan},
    topology::MAX_DEVICES,
};

const KERNEL_MODULE: &str = "sys/module/nvidia";
const MAX_EVENTS_AT_ONCE: usize = 256;
const UNKNOWN_XID: u64 = 999;

/// Holds the keys that say how NVML is used.
#[derive(Clone, Debug, PartialEq)]
pub struct NvmlSettings {
    pub library: Option<PathBuf>,
    pub ignored_xids: Vec<u64>,
    /// Says how long a card must be free of faults to be healthy again.
    pub recover_after: Duration,
}

/// Maps each card to an event set of its own, since a failed registration frees the whole set.
type EventSets<'nvml> = HashMap<String, EventSet<'nvml>>;

self_cell::self_cell!(
    struct Session {
        owner: Nvml,
        #[covariant]
        dependent: EventSets,
    }
);

/// Holds the loaded library, and what is known of the cards.
pub struct Discovery {
    settings: NvmlSettings,
    session: Option<Session>,
    known: KnownDevices,
    /// Holds the time and the reason of each card's latest fault.
    faults: HashMap<String, (Instant, String)>,
    /// Lists the cards that answered in the last scan.
    answering: HashSet<String>,
    /// Lists the UUIDs of display cards, so that a failed query for a name does not offer one.
    display_cards: HashSet<String>,
    /// Says since when the node has had a driver for which this process has no library.
    library_missing_since: Option<Instant>,
}

impl Discovery {
    pub fn new(settings: NvmlSettings) -> Self {
        let (session, known, faults, answering, display_cards, library_missing_since) = Default::default();
        Self { settings, session, known, faults, answering, display_cards, library_missing_since }
    }

    pub fn scan(&mut self, host: &Host) -> DriverScan {
        self.drain_events();
        let mut raw = self.query();
        self.faults.retain(|_, (time, _)| time.elapsed() < self.settings.recover_after);
        // A driver that fails for a moment says nothing against any one card.
        if let Ok(RawScan { cards, .. }) = &mut raw {
            for card in &mut *cards {
                let id = &card.info.id;
                if self.known.contains(id) && !self.answering.contains(id) {
                    self.faults.insert(id.clone(), (Instant::now(), "it was lost a moment ago".into()));
                }
                card.fault = self.faults.get(id).map(|(_, fault)| fault.clone());
            }
            self.answering = cards.iter().map(|card| card.info.id.clone()).collect();
        }
        let needs_new_library = self.needs_new_library(host, raw.as_ref().err(), Instant::now());
        let mut result = self.known.update(host, raw, Instant::now());
        if let Some(outage) = &mut result.scan.outage {
            outage.needs_restart |= needs_new_library;
        }
        result
    }

    /// Says whether a card has a new fault, or has been free of faults for long enough.
    pub fn health_changed(&mut self) -> bool {
        self.drain_events()
            || self.faults.values().any(|(time, _)| time.elapsed() >= self.settings.recover_after)
    }

    fn query(&mut self) -> Result<RawScan> {
        // The session is dropped on failure, so that a reloaded driver gets a fresh start.
        let mut session = match self.session.take() {
            Some(session) => session,
            None => Session::new(nvml::open(self.settings.library.as_deref())?, |_| EventSets::new()),
        };
        let raw = session.with_dependent_mut(|library, events| self.query_cards(library, events))?;
        self.session = Some(session);
        Ok(raw)
    }

    fn query_cards<'nvml>(&mut self, library: &'nvml Nvml, events: &mut EventSets<'nvml>) -> Result<RawScan> {
        let count = library.device_count().context("NVML cannot count the cards")?.min(MAX_DEVICES as u32);
        ensure!(count > 0, "NVML finds no cards; its driver may still be starting");
        let gpus = (0..count).map(|index| library.device_by_index(index)).collect_vec();
        let present = gpus.iter().flatten().filter_map(|gpu| nvml::address(gpu.pci_info()));
        let local = present.chain(self.known.addresses()).collect_vec();

        let (mut raw, mut is_any_lost) = (RawScan { expected: gpus.len(), ..RawScan::default() }, false);
        for (index, gpu) in (0..).zip(gpus) {
            if let Some(id) =
                gpu.as_ref().ok().and_then(|gpu| nvml::display_card(gpu, &mut self.display_cards))
            {
                raw.skipped.push(format!("{id}: it is a display card"));
                self.known.forget(&id);
                raw.expected -= 1;
                continue;
            }
            match gpu
                .map_err(anyhow::Error::from)
                .and_then(|gpu| Ok((nvml::describe(&gpu, index, &local)?, gpu)))
            {
                Err(error) => {
                    is_any_lost |=
                        matches!(error.downcast_ref(), Some(NvmlError::GpuLost | NvmlError::ResetRequired));
                    raw.warnings.push(format!("GPU {index} does not answer: {error:#}"));
                }
                Ok((card, gpu)) if gpu.mig_mode().is_ok_and(|mode| mode.current != 0) => {
                    raw.warnings.push(format!("{} is skipped: it is in MIG mode", card.info.id));
                    self.known.forget(&card.info.id);
                    raw.expected -= 1;
                }
                Ok((card, gpu)) => {
                    let id = &card.info.id;
                    if !events.contains_key(id) {
                        match nvml::subscribe(library, &gpu) {
                            Ok(set) => drop(events.insert(id.clone(), set)),
                            Err(error) => raw.warnings.push(format!("{id} reports no XID events: {error}")),
                        }
                    }
                    raw.cards.push(card);
                }
            }
        }
        // Unless the driver blames a card, it is this process that has lost its access to them all.
        if raw.cards.is_empty() && raw.expected > 0 && !is_any_lost {
            // The fault may still be the cards' own, so they must recover before they are offered again.
            self.answering.clear();
            bail!("no card answers: {}", raw.warnings.join("; "));
        }
        events.retain(|id, _| raw.cards.iter().any(|card| card.info.id == *id));
        Ok(raw)
    }

    /// Says whether only a new container can get a library that works, given how the last query failed.
    ///
    /// NVIDIA's runtime adds the library when it creates a container. The GPU Operator's adds none
    /// while the kernel module is not loaded, as after each boot.
    fn needs_new_library(&mut self, host: &Host, error: Option<&anyhow::Error>, now: Instant) -> bool {
        let is_missing = error.is_some_and(anyhow::Error::is::<MissingLibrary>) && host.has(KERNEL_MODULE);
        self.library_missing_since = is_missing.then(|| self.library_missing_since.unwrap_or(now));
        self.library_missing_since.is_some_and(|since| now - since >= LONGEST_OUTAGE)
            || matches!(error.and_then(anyhow::Error::downcast_ref), Some(NvmlError::LibRmVersionMismatch))
    }

    /// Records the XIDs that have arrived, and says whether any card has a fault that it did not have before.
    fn drain_events(&mut self) -> bool {
        let mut has_new_fault = false;
        for set in self.session.iter().flat_map(|session| session.borrow_dependent().values()) {
            for event in std::iter::from_fn(|| set.wait(0).ok()).take(MAX_EVENTS_AT_ONCE) {
                let xid = match event.event_data {
                    Some(XidError::Value(xid)) => xid,
                    Some(XidError::Unknown) => UNKNOWN_XID,
                    None => continue,
                };
                if !self.settings.ignored_xids.contains(&xid) {
                    let fault = (Instant::now(), format!("it reported XID {xid}"));
                    // A card that cannot even give its name is found lost by the next scan.
                    has_new_fault |=
                        event.device.uuid().ok().and_then(|card| self.faults.insert(card, fault)).is_none();
                }
            }
        }
        has_new_fault
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_calls_for_a_restart_only_after_the_driver_has_long_been_loaded() {
        let (root, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let (library, module) = (root.path().join("missing.so"), root.path().join("sys/module/nvidia"));
        let mut nvidia = Discovery::new(NvmlSettings {
            library: Some(library),
            ignored_xids: Vec::new(),
            recover_after: Duration::ZERO,
        });
        let host = Host::new(root.path()).unwrap();
        let mut needs_restart_at = |seconds| {
            let error = nvidia.query().err();
            nvidia.needs_new_library(&host, error.as_ref(), start + Duration::from_secs(seconds))
        };
        assert_eq!([0, 1000].map(&mut needs_restart_at), [false, false]);
        std::fs::create_dir_all(&module).unwrap();
        assert_eq!([1001, 1120, 1121].map(&mut needs_restart_at), [false, false, true]);
        std::fs::remove_dir(&module).unwrap();
        assert!(!needs_restart_at(1122));
    }
}
