//! Times GetPreferredAllocation's work on 8 cards of 80 GiB in units of 256 MiB, from bytes to bytes.

use std::{hint::black_box, sync::Arc, time::Instant};

use itertools::Itertools;
use linkmap::model::{CardId, Device, DeviceInfo, Link, LinkmapVariable, Resource};
use linkmap_plugin::{
    config::Config,
    device_plugin::prefer::{PodHints, prefer},
    inventory::units::UnitTable,
    kubelet::proto::v1beta1::{ContainerPreferredAllocationRequest, ContainerPreferredAllocationResponse},
};
use prost::Message;

fn main() {
    let config = Config::parse("resources: [{source: nvidia, share: {memory: 256Mi}}]", "".as_ref()).unwrap();
    let ids = (0..8).map(|card| format!("GPU-{card:08}-0000-0000-0000-000000000000")).collect_vec();
    let card = |id: &String| {
        Device::new(
            DeviceInfo { memory_mib: Some(80 << 10), ..DeviceInfo::new(id) },
            CardId::Uuid(id.clone()),
            Default::default(),
        )
    };
    let table = UnitTable::new(Arc::new(Resource {
        devices: ids.iter().map(card).collect(),
        links: ids.iter().tuple_combinations().map(|(a, b)| Link::new(a, b, 12)).collect(),
        ..config.rules[0].common.resource("example.com/memory".into(), &LinkmapVariable)
    }));

    let mut available = table.units.iter().map(|unit| unit.id.clone()).collect_vec();
    fastrand::Rng::with_seed(1).shuffle(&mut available);
    for size in [1, 160, 320] {
        let request = ContainerPreferredAllocationRequest {
            available_device_ids: available.clone(),
            must_include_device_ids: Vec::new(),
            allocation_size: size,
        };
        let request = request.encode_to_vec();
        let once = |_| {
            let start = Instant::now();
            let device_ids = prefer(&table, &Message::decode(&*request).unwrap(), &PodHints::default()).0;
            black_box(ContainerPreferredAllocationResponse { device_ids }.encode_to_vec());
            start.elapsed()
        };
        println!(
            "{size:>3} of {} ids: {:.2?}",
            available.len(),
            (0..101).map(once).sorted().nth(50).unwrap()
        );
    }
}
