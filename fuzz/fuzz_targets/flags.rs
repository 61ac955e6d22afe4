//! Fuzzes the reader of Go's command lines, with one argument a line.
#![no_main]

use linkmap_daemon::flags::try_parse;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let args = || ["linkmap"].into_iter().chain(input.lines()).map(Into::into);
    let _ = try_parse::<linkmap_sidecar::args::Args>(args());
    let _ = try_parse::<linkmap_plugin::args::Args>(args());
});
