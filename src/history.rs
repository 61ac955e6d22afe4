//! Remembers each card's faults and widest links, so that neither a restart nor a reload ends a fault.
//!
//! A program has one history for each source, which all of that source's rules share.

mod cards;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Result, ensure};
use itertools::Itertools;

pub use self::cards::*;
use crate::{
    host::{PathWatch, atomic_file::hidden_directory, list_directory},
    model::{Access, Address, DeviceInfo},
    state_file,
};

const SUFFIX: &str = "-history.json";
const ORDER_SUFFIX: &str = "-order.json";
/// Nodes under /dev can keep coming under new names, so the order of only this many is remembered.
const MAX_ORDERED: usize = 1024;

/// Holds a program's histories. By default they are kept in memory only.
#[derive(Clone, Debug, Default)]
pub struct Histories {
    files: Option<(PathBuf, &'static str, Access)>,
    by_name: Arc<Mutex<HashMap<String, History>>>,
}

/// Holds one source's history. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct History(Arc<Mutex<Shared>>);

#[derive(Debug, Default)]
struct Shared {
    known: KnownCards,
    file: Option<(PathBuf, Access)>,
    /// Watches the file since it was last read or written.
    watch: Option<PathWatch>,
    is_unsaved: bool,
    read_error: Option<String>,
    write_error: Option<String>,
    has_driver_worked: bool,
}

impl Histories {
    /// Keeps the histories of `program` in `.linkmap/` under `features_dir`.
    pub fn in_files(features_dir: &Path, program: &'static str, access: Access) -> Self {
        Self { files: Some((hidden_directory(features_dir), program, access)), ..Self::default() }
    }

    pub fn of(&self, source: &str) -> History {
        let program = self.files.as_ref().map_or("", |(_, program, _)| program);
        self.named(format!("{program}-{source}{SUFFIX}"))
    }

    /// Adds to the cards of a source that either program has seen since the boot, and returns them all.
    ///
    /// `only` and `except` count these. So a card that is lost or forgotten moves no other to a new number, and both
    /// programs agree. Each card's `id` must be its address, or its node's path.
    pub fn remember_order(
        &self,
        source: &str,
        present: impl IntoIterator<Item = DeviceInfo>,
    ) -> Vec<DeviceInfo> {
        self.named(format!("{source}{ORDER_SUFFIX}")).update(|known| {
            for info in present {
                if known.cards.len() < MAX_ORDERED {
                    let card = known.card(&info.id);
                    card.info = info;
                }
            }
            known.cards.values().map(|card| card.info.clone()).collect()
        })
    }

    /// Does the same for cards that have PCI addresses, and returns those in order.
    pub fn remember_addresses(
        &self,
        source: &str,
        present: impl IntoIterator<Item = Address>,
    ) -> Vec<Address> {
        let card = |address: Address| DeviceInfo { pci: Some(address), ..DeviceInfo::new(address) };
        self.remember_order(source, present.into_iter().map(card))
            .iter()
            .filter_map(|card| card.pci)
            .sorted()
            .collect()
    }

    fn named(&self, name: String) -> History {
        let file = self.files.as_ref().map(|(directory, _, access)| (directory.join(&name), *access));
        let new = || History(Arc::new(Mutex::new(Shared { file, ..Shared::default() })));
        lock(&self.by_name).entry(name).or_insert_with(new).clone()
    }
}

impl History {
    /// Reads or changes what is known, and saves any change. `change` must not call a driver, which can hang.
    pub fn update<T>(&self, change: impl FnOnce(&mut KnownCards) -> T) -> T {
        let mut shared = lock(&self.0);
        shared.reload();
        let before = shared.known.clone();
        let result = change(&mut shared.known);
        shared.is_unsaved |= shared.known != before;
        shared.save();
        result
    }

    /// Says what is wrong with the file, if anything.
    pub fn warnings(&self) -> Vec<String> {
        let shared = lock(&self.0);
        let unread = shared.read_error.iter().map(|error| format!("{error}; the faults in it are unknown"));
        unread
            .chain(
                shared
                    .write_error
                    .iter()
                    .map(|error| format!("{error}; a restart will forget the cards' faults")),
            )
            .collect()
    }

    /// Notes whether the driver answered just now, and says whether it has ever answered this process.
    pub fn has_driver_worked(&self, answers: bool) -> bool {
        let mut shared = lock(&self.0);
        shared.has_driver_worked |= answers;
        shared.has_driver_worked
    }
}

impl Shared {
    /// Takes in what another process has written, such as [`forget`]. A file that is gone or damaged ends no fault.
    fn reload(&mut self) {
        let Some((path, _)) = &self.file else { return };
        if self.watch.as_ref().is_some_and(|watch| !watch.changed()) {
            return;
        }
        self.watch = Some(PathWatch::of(path));
        let loaded = state_file::load(path);
        self.read_error = loaded.as_ref().err().map(|error| format!("{error:#}"));
        match loaded {
            Ok(Some(known)) => self.known = known,
            _ => self.is_unsaved |= self.known != KnownCards::default(),
        }
    }

    fn save(&mut self) {
        if let (true, Some((path, Access::ReadWrite))) = (self.is_unsaved, &self.file) {
            self.write_error = state_file::save(path, &self.known).err().map(|error| format!("{error:#}"));
            self.is_unsaved = self.write_error.is_some();
            self.watch = Some(PathWatch::of(path));
        }
    }
}

/// Removes a card from the history of every program on the node, and returns a line for each file that had it.
/// `card` is its id or its PCI address.
pub fn forget(features_dir: &Path, card: &str) -> Result<String> {
    let (directory, mut report, mut others) = (hidden_directory(features_dir), String::new(), Vec::new());
    for name in list_directory(&directory)?.into_iter().filter(|name| name.ends_with(SUFFIX)) {
        let path = directory.join(name);
        // A file that cannot be read holds nothing that a program would go by.
        let Ok(Some::<KnownCards>(mut known)) = state_file::load(&path) else { continue };
        if known.forget(card.trim()) {
            state_file::save(&path, &known)?;
            report += &format!("forgot {card} in {}\n", path.display());
        }
        others.extend(known.cards.into_keys());
    }
    let others = if others.is_empty() { "none".into() } else { others.iter().unique().join(", ") };
    ensure!(
        !report.is_empty(),
        "no history in {} has the card {card:?}; they have {others}",
        directory.display()
    );
    Ok(report)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const STORED: &str = include_str!("../testdata/formats/history-v1.json");
    const WITH_PARTITIONS: &str = include_str!("../testdata/formats/history-v1-partitions.json");

    fn of_this_boot(text: &str) -> String {
        text.replace(
            "00000000-0000-0000-0000-000000000000",
            fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim(),
        )
    }

    /// Opens a history whose file has this text.
    fn open(directory: &Path, text: &str) -> (History, PathBuf) {
        let path = directory.join(".linkmap/plugin-nvidia-history.json");
        fs::create_dir_all(hidden_directory(directory)).unwrap();
        fs::write(&path, text).unwrap();
        (Histories::in_files(directory, "plugin", Access::ReadWrite).of("nvidia"), path)
    }

    #[test]
    fn a_stored_version_1_file_opens_whole_and_is_written_again_when_it_is_gone() {
        for stored in [STORED, WITH_PARTITIONS] {
            let (directory, text) = (tempfile::tempdir().unwrap(), of_this_boot(stored));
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
