//! Remembers each source's cards since the boot, so that neither a restart nor a reload ends a fault.
//!
//! A program has one history for each source, which all of that source's rules share. It has the cards with their
//! faults and widest links, the order in which they are numbered, and the sidecar's last reading.

mod cards;
mod counter;
mod degradation;
mod names;
mod order;
mod rdma;
mod snapshot;
mod time;

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use itertools::Itertools;

use self::order::Order;
pub use self::{
    cards::*,
    counter::Counter,
    degradation::*,
    names::{find_card, forget},
    rdma::KnownRdma,
    snapshot::Snapshot,
    time::*,
};
use crate::{
    model::{Address, DeviceInfo},
    state::{Place, StateDir, Store, lock},
};

/// Opens a program's histories. By default they are kept in memory only.
#[derive(Clone, Default)]
pub struct Histories {
    state: Option<(StateDir, &'static str)>,
    by_source: Arc<Mutex<HashMap<String, History>>>,
}

/// Remembers one source's cards. Clones share what they remember.
#[derive(Clone, Default)]
pub struct History {
    cards: Store<KnownCards>,
    order: Store<Order>,
    pub snapshot: Store<Snapshot>,
    has_driver_worked: Arc<AtomicBool>,
}

impl Histories {
    pub fn in_files(state: &StateDir, program: &'static str) -> Self {
        Self { state: Some((state.clone(), program)), ..Self::default() }
    }

    pub fn of(&self, source: &str) -> History {
        let open = |(state, program): &(StateDir, &str)| History {
            cards: state.open(Place::History { name: &format!("{program}-{source}") }),
            order: state.open(Place::Order { source }),
            snapshot: state.open(Place::Snapshot { source }),
            has_driver_worked: Arc::default(),
        };
        let new = || self.state.as_ref().map(open).unwrap_or_default();
        lock(&self.by_source).entry(source.to_owned()).or_insert_with(new).clone()
    }
}

impl History {
    /// Reads or changes what is known, and saves any change. `change` must not call a driver, which can hang.
    pub fn update<T>(&self, change: impl FnOnce(&mut KnownCards) -> T) -> T {
        self.cards.update(|stored| {
            let was_stored = stored.is_some();
            let result = change(stored.get_or_insert_default());
            stored.take_if(|known| !was_stored && *known == KnownCards::default());
            result
        })
    }

    /// Adds to the cards that either program has seen since the boot, and returns them all.
    ///
    /// `only` and `except` count these. So a card that is lost or forgotten moves no other to a new number, and both
    /// programs agree. Each card's `id` must be its address, or its node's path.
    pub fn remember_order(&self, present: impl IntoIterator<Item = DeviceInfo>) -> Vec<DeviceInfo> {
        self.order.update(|order| {
            present.into_iter().for_each(|card| order.get_or_insert_default().add(&card));
            order.iter().flat_map(Order::cards).cloned().collect()
        })
    }

    /// Does the same for cards that have PCI addresses, and returns those in order.
    pub fn remember_addresses(&self, present: impl IntoIterator<Item = Address>) -> Vec<Address> {
        let card = |address: Address| DeviceInfo { pci: Some(address), ..DeviceInfo::new(address) };
        let seen = self.remember_order(present.into_iter().map(card));
        seen.iter().filter_map(|card| card.pci).sorted().collect()
    }

    /// Says what is wrong with the files of the cards and of the snapshot, if anything.
    pub fn warnings(&self) -> Vec<String> {
        [self.cards.contents().warnings(), self.snapshot.contents().warnings()].concat()
    }

    /// Notes whether the driver answered just now, and says whether it has ever answered this process.
    pub fn has_driver_worked(&self, answers: bool) -> bool {
        self.has_driver_worked.fetch_or(answers, SeqCst) || answers
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        path::{Path, PathBuf},
    };

    use super::*;
    use crate::model::Access;

    const STORED: &str = include_str!("../testdata/formats/history-v1.json");
    const WITH_PARTITIONS: &str = include_str!("../testdata/formats/history-v1-partitions.json");
    const WITH_FABRIC: &str = include_str!("../testdata/formats/history-v1-fabric.json");
    const WITH_SIGNALS: &str = include_str!("../testdata/formats/history-v1-signals.json");

    fn of_this_boot(text: &str) -> String {
        text.replace(
            "00000000-0000-0000-0000-000000000000",
            fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim(),
        )
    }

    /// Opens a history whose file has this text.
    fn open(directory: &Path, text: &str) -> (History, PathBuf) {
        let path = directory.join(".linkmap/plugin-nvidia-history.json");
        fs::create_dir_all(StateDir::path_in(directory)).unwrap();
        fs::write(&path, text).unwrap();
        (Histories::in_files(&StateDir::new(directory, Access::ReadWrite), "plugin").of("nvidia"), path)
    }

    #[test]
    fn a_stored_version_1_file_opens_whole_and_is_written_again_when_it_is_gone() {
        for stored in [STORED, WITH_PARTITIONS, WITH_FABRIC, WITH_SIGNALS] {
            let directory = tempfile::tempdir().unwrap();
            let text = of_this_boot(stored);
            let (history, path) = open(directory.path(), &text);
            assert_eq!(history.update(|known| known.cards["GPU-0"].xids[&79]), 5_000_000);

            fs::remove_file(&path).unwrap();
            history.update(|_| ());
            let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
            assert_eq!(parse(&fs::read_to_string(path).unwrap()), parse(&text));
        }
    }

    #[test]
    fn a_file_of_another_boot_counts_for_nothing_and_a_bad_one_is_named() {
        for (text, warning) in [
            (STORED.to_owned(), None),
            (of_this_boot(STORED).replace("\"version\": 1", "\"version\": 2"), Some("it has version 2")),
            (of_this_boot(&STORED[..200]), Some("EOF while parsing")),
        ] {
            let directory = tempfile::tempdir().unwrap();
            let (history, _) = open(directory.path(), &text);
            assert_eq!(history.update(|known| known.cards.len()), 0);
            let warnings = history.warnings().concat();
            assert!(warning.map_or(warnings.is_empty(), |part| warnings.contains(part)), "{warnings}");
        }
    }
}
