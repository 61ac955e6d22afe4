//! Fuzzes the reader of the matrix of nvidia-smi and xpu-smi.
#![no_main]

use linkmap_plugin::commands::verify::matrix;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Ok(matrix) = matrix::parse(input) else { return };
    for ((a, b), lanes) in matrix.links {
        assert!(a < b && lanes > 0 && matrix.cards.contains(&a) && matrix.cards.contains(&b));
    }
});
