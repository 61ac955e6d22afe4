//! Fuzzes the reader of xpumanager's /metrics body.
#![no_main]

use linkmap::{
    input::xpum::{AGREEING_SCRAPES, LineFilter, ScrapeParser},
    labels::facts,
};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let read = |chunk: usize| {
        let mut parser = ScrapeParser::default();
        let scrape = |_| {
            let mut filter = LineFilter::default();
            parser.accept(input.chunks(chunk).try_for_each(|bytes| filter.push(bytes)).map(|()| filter)).ok()
        };
        (0..AGREEING_SCRAPES).map(scrape).fold(None, |_, last| last)
    };
    let reading = read(usize::MAX);
    assert_eq!(reading, read(7));
    if let Some(reading) = reading {
        reading.topology.validate().unwrap();
        facts::labels("intel", &reading.topology).unwrap();
    }
});
