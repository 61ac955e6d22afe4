//! Fuzzes the reader of the node annotation.
#![no_main]

use linkmap_k8s::node_annotation::{decode, encode};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Ok(decoded) = decode(input) else { return };
    let resources: Vec<_> = decoded.resources.iter().map(|(resource, _)| resource.clone()).collect();
    assert_eq!(decode(&encode(&resources, decoded.expires)).unwrap().resources, decoded.resources);
});
