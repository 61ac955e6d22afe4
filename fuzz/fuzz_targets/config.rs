//! Fuzzes the reader of the plugin's config.
#![no_main]

use linkmap_plugin::config::Config;

libfuzzer_sys::fuzz_target!(|input: &str| {
    if let Err(error) = Config::parse(input, "".as_ref()) {
        assert!(!error.to_string().is_empty());
    }
});
