//! Reads the cards that a fake vendor library shows. The file is read on every call, so tests can change it.
//!
//! Each line is a card: its state, and where each port leads: to a card's number, to a switch
//! (`s`), off the node (`x`), or nowhere (`-`); `?` makes NVML fail to say. The file `down` is a driver that is not ready,
//! `mismatch` one of another version than the library, and `hang` one that never answers.
//!
//! A word such as `fabric=7` on a card's line is a setting, which the library's own file explains.

use std::sync::{Arc, Mutex};

/// Exports C functions that give a status code.
macro_rules! export {
    ($($(#[$meta:meta])* fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {
        $($(#[$meta])* #[unsafe(no_mangle)] extern "C" fn $name($($argument: $type),*) -> i32 $body)*
    };
}

#[derive(Clone)]
pub struct Card {
    pub state: String,
    pub ports: Arc<[String]>,
    settings: Arc<[String]>,
}

impl Card {
    #[allow(dead_code, reason = "only one of the libraries has settings")]
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.settings.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }
}

/// The chart gives its pods no such variable, so a test's image holds the file at a fixed path.
pub fn path() -> String {
    std::env::var("LINKMAP_FAKE_CARDS").unwrap_or("/etc/fake-cards".into())
}

/// Returns the cards. It parses the file only when that has changed, so that a benchmark does not measure the parsing.
pub fn all() -> Option<Vec<Card>> {
    static LAST: Mutex<(String, Vec<Card>)> = Mutex::new((String::new(), Vec::new()));
    let text = loop {
        match std::fs::read_to_string(path()).ok().filter(|text| text != "down" && text != "mismatch")? {
            text if text == "hang" => std::thread::sleep(std::time::Duration::from_millis(50)),
            text => break text,
        }
    };
    let card = |line: &str| {
        let mut words = line.split_whitespace().map(String::from);
        let state = words.next().unwrap();
        let (settings, ports): (Vec<_>, Vec<_>) = words.partition(|word| word.contains('='));
        Card { state, ports: ports.into(), settings: settings.into() }
    };
    let mut last = LAST.lock().unwrap();
    if last.0 != text {
        *last = (text.clone(), text.lines().map(card).collect());
    }
    Some(last.1.clone())
}

pub fn answering(index: usize) -> Option<Card> {
    all()?.into_iter().nth(index).filter(|card| card.state != "lost")
}

/// Writes `value` into the caller's struct, and gives the code for success.
pub fn put<T>(to: *mut u8, offset: usize, value: T) -> i32 {
    // SAFETY: the ABI has the caller pass a struct with a T at this offset.
    unsafe { to.add(offset).cast::<T>().write_unaligned(value) };
    0
}

pub fn put_text(to: *mut u8, offset: usize, text: &str) -> i32 {
    text.bytes().chain([0]).enumerate().map(|(at, byte)| put(to, offset + at, byte)).sum()
}
