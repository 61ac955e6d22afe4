//! Fuzzes the reader of the matrix of nvidia-smi and xpu-smi.
#![no_main]

use linkmap::model::topology::matrix::Matrix;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Ok(matrix) = Matrix::parse(input) else { return };
    for ((a, b), lanes) in matrix.lanes() {
        assert!(a < b && lanes > 0 && matrix.numbers.contains(&a) && matrix.numbers.contains(&b));
    }
});
