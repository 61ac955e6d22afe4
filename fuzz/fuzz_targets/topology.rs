//! Fuzzes the reader of the topology file.
#![no_main]

use linkmap::{
    labels::facts,
    model::{Graph, Topology},
    pick::{Request, pick},
};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Ok(file) = Topology::parse(input) else { return };
    let topology = file.topology;
    assert_eq!(Topology::parse(&topology.to_json().to_string()).unwrap().topology, topology);
    facts::labels("file", &topology).unwrap();
    let free: Vec<_> = (0..topology.devices.len()).collect();
    let size = free.len() / 2;
    assert_eq!(pick(&Graph::new(&topology), Request { free: &free, size, ..Request::default() }).len(), size);
});
