//! Times the making of a ResourceSlice, from the inventory to its JSON, with every card free.

use std::{hint::black_box, sync::Arc, time::Instant};

use itertools::Itertools;
use linkmap::model::{CardId, ContainerEdits, Device, DeviceInfo, Link, LinkmapVariable, Resource};
use linkmap_plugin::{
    config::Config,
    dra::{
        offer::Offer,
        slice::{self, Features},
    },
    inventory::Inventory,
};

fn main() {
    let torus = |side: usize| {
        let step = move |a: usize, b: usize| usize::min(a.abs_diff(b), side - a.abs_diff(b));
        move |a: usize, b: usize| 2 * u32::from(step(a / side, b / side) + step(a % side, b % side) == 1)
    };
    let mut rng = fastrand::Rng::with_seed(1);
    measure("8, switch", 8, |_, _| 12);
    measure("16, torus", 16, torus(4));
    measure(
        "16, tiles of 8 cards",
        16,
        |a, b| if a / 2 == b / 2 { 32 } else { 4 * u32::from(a % 2 == b % 2) },
    );
    measure("16, switch", 16, |_, _| 6);
    measure("16, switch, one link down", 16, |a, b| if (a, b) == (0, 1) { 0 } else { 6 });
    measure("16, pairs", 16, |a, b| 12 * u32::from(a / 2 == b / 2));
    measure("16, two meshes, one link", 16, |a, b| {
        4 * u32::from(a / 8 == b / 8) + u32::from((a, b) == (7, 8))
    });
    measure("16, two meshes, thin links", 16, |a, b| if a / 8 == b / 8 { 16 } else { 1 });
    measure("16, random", 16, |_, _| rng.u32(..4));
    measure("64, torus", 64, torus(8));
    measure("64, 8 x 8 partitions", 64, |a, b| if a / 8 == b / 8 { 8 } else { 1 });
    measure("64, switch, one link down", 64, |a, b| if (a, b) == (0, 1) { 0 } else { 6 });
    measure("64, random", 64, |_, _| rng.u32(..4));
    measure("128, random", 128, |_, _| rng.u32(..4));
}

fn measure(name: &str, size: usize, mut lanes: impl FnMut(usize, usize) -> u32) {
    let rule = Config::parse("resources: [{source: nvidia, api: dra}]", "".as_ref()).unwrap().rules.remove(0);
    let card = |at: usize| {
        let (numa, pcie) =
            (Some((2 * at / size) as u32), vec![format!("pci{}", at / 4), (at / 2).to_string()]);
        let info = DeviceInfo { numa, pcie, memory_mib: Some(80 << 10), ..DeviceInfo::new(at.to_string()) };
        Device::new(info, CardId::Uuid(format!("GPU-{at}")), ContainerEdits::default())
    };
    let links =
        (0..size).tuple_combinations().map(|(a, b)| Link::new(a.to_string(), b.to_string(), lanes(a, b)));
    let resource = Resource {
        devices: (0..size).map(card).collect(),
        links: links.filter(|link| link.lanes > 0).collect(),
        ..rule.common.resource("example.com/gpu".into(), &LinkmapVariable)
    };
    let inventory = Inventory { resources: vec![Arc::new(resource)], ..Inventory::default() };
    let once = |_| {
        let start = Instant::now();
        let devices = slice::devices(&Offer::new(&inventory, &[], &[], None), Features::default());
        black_box(serde_json::to_vec(&devices).unwrap());
        start.elapsed()
    };
    println!("{name:<28} {:>10.2?}", (0..7).map(once).sorted().nth(3).unwrap());
}
