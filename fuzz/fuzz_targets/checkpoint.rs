//! Fuzzes the reader of the kubelet's checkpoint.
#![no_main]

use linkmap_plugin::holders::checkpoint::Checkpoint;

libfuzzer_sys::fuzz_target!(|input: &str| {
    assert_eq!(Checkpoint::parse(input).ok(), Checkpoint::parse(&format!("{input}\r\n")).ok());
});
