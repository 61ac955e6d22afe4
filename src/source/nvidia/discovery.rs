//! Finds NVIDIA's cards through NVML, and follows their health.

use std::{cell::LazyCell, collections::HashMap, path::PathBuf, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use nvml_wrapper::{EventSet, Nvml, error::NvmlError};

use super::{
    card, mig,
    nvml::{self, MissingLibrary},
    port_errors,
};
use crate::{
    config::CommonSettings,
    history::{Finding, boot_time},
    host::Host,
    model::{DeviceInfo, MAX_DEVICES},
    source::tracker::{
        CardTracker, DriverScan, LONGEST_OUTAGE, PORT_ERROR_PERIOD, RawScan, SilentCard, leaves_out,
    },
};

const KERNEL_MODULE: &str = "sys/module/nvidia";
const MAX_EVENTS_AT_ONCE: usize = 256;

/// Maps each card to an event set of its own, since a failed registration frees the whole set.
type EventSets<'nvml> = HashMap<String, EventSet<'nvml>>;

self_cell::self_cell!(
    struct Session {
        owner: Nvml,
        #[covariant]
        dependent: EventSets,
    }
);

/// The loaded library.
#[derive(Default)]
pub struct Discovery {
    library: Option<PathBuf>,
    session: Option<Session>,
    tracker: CardTracker,
    /// Says since when the node has had a driver for which this process has no library.
    library_missing_since: Option<Instant>,
    port_errors_read: Option<Instant>,
}

impl Discovery {
    pub fn new(library: Option<PathBuf>, tracker: CardTracker) -> Self {
        Self { library, tracker, ..Self::default() }
    }

    pub fn scan(&mut self, host: &Host, rule: &CommonSettings) -> DriverScan {
        self.drain_events();
        let raw = self.query(host, rule);
        let needs_new_library = self.needs_new_library(host, raw.as_ref().err(), Instant::now());
        let mut result = self.tracker.update(host, rule, raw, Instant::now());
        if let Some(outage) = &mut result.scan.outage {
            outage.needs_restart |= needs_new_library;
        }
        result
    }

    /// Says whether a card has reported an XID, or has been free of faults for long enough.
    pub fn health_changed(&mut self) -> bool {
        self.drain_events() || self.tracker.is_recovery_due()
    }

    fn query(&mut self, host: &Host, rule: &CommonSettings) -> Result<RawScan> {
        // The session is dropped on failure, so that a reloaded driver gets a fresh start.
        let mut session = match self.session.take() {
            Some(session) => session,
            None => Session::new(nvml::open(self.library.as_deref())?, |_| EventSets::new()),
        };
        let with_errors = self.port_errors_read.is_none_or(|time| time.elapsed() >= PORT_ERROR_PERIOD);
        let raw = session.with_dependent_mut(|library, events| {
            self.query_cards(host, rule, library, events, with_errors)
        })?;
        self.port_errors_read = with_errors.then(Instant::now).or(self.port_errors_read);
        self.session = Some(session);
        Ok(raw)
    }

    fn query_cards<'nvml>(
        &self,
        host: &Host,
        rule: &CommonSettings,
        library: &'nvml Nvml,
        events: &mut EventSets<'nvml>,
        with_errors: bool,
    ) -> Result<RawScan> {
        let history = &self.tracker.history;
        let count = library.device_count().context("NVML cannot count the cards")?.min(MAX_DEVICES as u32);
        ensure!(count > 0, "NVML finds no cards; its driver may still be starting");
        let gpus = (0..count).map(|index| library.device_by_index(index)).collect_vec();
        let addresses = gpus.iter().map(|gpu| nvml::address(gpu.as_ref().ok()?.pci_info())).collect_vec();
        let mut local = addresses.iter().flatten().copied().collect_vec();
        history.update(|known| local.extend(known.cards.values().filter_map(|card| card.info.pci)));

        let mut raw = RawScan::default();
        let mut is_any_lost = false;
        let capabilities = LazyCell::new(|| mig::read_capabilities(host));
        for (index, gpu) in gpus.into_iter().enumerate() {
            match gpu.map_err(anyhow::Error::from).and_then(|gpu| Ok((card::describe(&gpu, &local)?, gpu))) {
                Err(error) => {
                    is_any_lost |=
                        matches!(error.downcast_ref(), Some(NvmlError::GpuLost | NvmlError::ResetRequired));
                    raw.warnings.push(format!("GPU {index} does not answer: {error:#}"));
                    raw.silent.push(SilentCard { index, pci: addresses[index] });
                }
                Ok((mut card, gpu)) => {
                    let findings = || card.checks.iter().flat_map(|(_, finding)| finding);
                    let is_left_out = findings().any(|finding| leaves_out(finding, rule));
                    if !is_left_out && findings().any(|finding| matches!(finding, Finding::Partitioned(_))) {
                        mig::add_to(&mut card, &gpu, &capabilities, &mut raw.warnings);
                    }
                    if let Some(ports) = card.ports.as_ref().filter(|_| with_errors && !is_left_out) {
                        card.port_errors = port_errors::read(&gpu, ports);
                    }
                    let id = &card.info.id;
                    if !is_left_out && !events.contains_key(id) {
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
        if raw.cards.is_empty() && !is_any_lost {
            // The fault may still be the cards' own, so they must recover before they are offered again.
            if history.has_driver_worked(false) {
                history.update(|known| known.cards.values_mut().for_each(|card| card.set_lost(true)));
            }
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

    /// Records the XIDs that have arrived, and says whether there was one that counts.
    fn drain_events(&mut self) -> bool {
        let mut reported = Vec::new();
        let Some(session) = &self.session else { return false };
        for set in session.borrow_dependent().values() {
            let events = std::iter::from_fn(|| nvml::next_event(session.borrow_owner(), set));
            for (gpu, event) in events.take(MAX_EVENTS_AT_ONCE) {
                if !self.tracker.policy.ignored_xids.contains(&event.eventData) {
                    reported.push((gpu.uuid().ok(), nvml::address(gpu.pci_info()), event));
                }
            }
        }
        if reported.is_empty() {
            return false;
        }
        self.tracker.history.update(|known| {
            // A card that gives neither its name nor its address is found lost by the next scan.
            for (id, address, event) in reported {
                let is_meant = |info: &DeviceInfo| {
                    id.as_ref().map_or(address.is_some() && info.pci == address, |id| info.id == *id)
                };
                if let Some(card) = known.cards.values_mut().find(|card| is_meant(&card.info)) {
                    let partition = mig::index(event.gpuInstanceId, event.computeInstanceId);
                    let xids = match partition.filter(|_| card.partition_mode().is_some()) {
                        Some(index) => card.partition_xids.entry(index).or_default(),
                        None => &mut card.xids,
                    };
                    xids.insert(event.eventData, boot_time());
                }
            }
        });
        true
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_missing_library_calls_for_a_restart_only_after_the_driver_has_long_been_loaded() {
        let root = tempfile::tempdir().unwrap();
        let start = Instant::now();
        let library = root.path().join("missing.so");
        let module = root.path().join("sys/module/nvidia");
        let mut nvidia = Discovery::new(Some(library), CardTracker::default());
        let host = Host::new(root.path()).unwrap();
        let mut needs_restart_at = |seconds| {
            let error = nvidia.query(&host, &CommonSettings::new(crate::source::SOURCES[0])).err();
            nvidia.needs_new_library(&host, error.as_ref(), start + Duration::from_secs(seconds))
        };
        assert_eq!([0, 1000].map(&mut needs_restart_at), [false, false]);
        std::fs::create_dir_all(&module).unwrap();
        assert_eq!([1001, 1120, 1121].map(&mut needs_restart_at), [false, false, true]);
        std::fs::remove_dir(&module).unwrap();
        assert!(!needs_restart_at(1122));
    }
}
