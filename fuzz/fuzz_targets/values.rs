//! Fuzzes the reader of quantities, PCI addresses and Go's numbers.
#![no_main]

use linkmap::model::{Address, quantity};

libfuzzer_sys::fuzz_target!(|input: &str| {
    if let Some(value) = quantity::parse(input) {
        assert_eq!(quantity::parse(&value.to_string()), Some(value));
        if let Ok(float) = input.trim().parse::<f64>() {
            assert!((float - value as f64).abs() <= float * 1e-9, "{value}");
        }
    }
    if let Ok(address) = input.parse::<Address>() {
        assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    }
    let _ = linkmap_daemon::flags::number::<u16>(input);
});
