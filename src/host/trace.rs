//! Notes which of the host's files this process looks at, so that a capture has those and no others.
//!
//! A capture cannot simply copy a card's directory: reading some files in sysfs clears a counter, or wakes the card.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock, PoisonError},
};

/// Says what was done with a path.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Look {
    /// It was looked up, for whether it exists or where it leads.
    Found,
    Listed,
    Read,
}

/// Lists what was done with each path. A relative path starts at the host's root.
pub type Trace = BTreeSet<(Look, PathBuf)>;

static TRACE: OnceLock<Mutex<Trace>> = OnceLock::new();

/// Starts to take notes, on all threads.
pub fn start() {
    TRACE.get_or_init(Mutex::default);
}

/// Returns the notes so far.
pub fn take() -> Trace {
    let take =
        |trace: &Mutex<Trace>| std::mem::take(&mut *trace.lock().unwrap_or_else(PoisonError::into_inner));
    TRACE.get().map(take).unwrap_or_default()
}

/// Notes a path, if notes are being taken, and returns it.
pub fn note<P: AsRef<Path>>(look: Look, path: P) -> P {
    if let Some(trace) = TRACE.get() {
        trace.lock().unwrap_or_else(PoisonError::into_inner).insert((look, path.as_ref().into()));
    }
    path
}

/// Notes a path that is about to be looked up.
pub fn found<P: AsRef<Path>>(path: P) -> P {
    note(Look::Found, path)
}
