use linkmap::model::{ContainerEdits, DeviceInfo, DeviceNode, Part};

use super::*;
use crate::testing;

fn device(id: &str, card: CardId) -> Device {
    Device::new(DeviceInfo::new(id), card, ContainerEdits::default())
}

fn node(id: &str, hardware: &[&str]) -> Device {
    let path = format!("/dev/{id}");
    let hardware = hardware.iter().map(|name| name.to_string()).collect();
    let nodes = vec![DeviceNode {
        path: path.clone(),
        target: path.clone(),
        number: id.into(),
        hardware,
        sysfs: None,
    }];
    Device { nodes, ..device(id, CardId::Path(path)) }
}

fn names(devices: impl Into<Vec<Device>>) -> Vec<String> {
    of_devices(&Resource { devices: devices.into(), ..testing::resource(&testing::rule("a.b/c", ""), &[]) })
}

/// Claims hold these names across upgrades, so none may ever change.
#[test]
fn the_names_are_those_that_claims_have_stored() {
    let card = device("card3", CardId::Pci("0000:3a:00.0".parse().unwrap()));
    let part = |kind, index| Part { kind, index, count: 2 };
    let devices = [
        card.part("tile".into(), part(PartKind::Tile, 1)),
        card.part("function".into(), part(PartKind::Function, 14_849)),
        card.clone(),
        device("", CardId::Uuid("GPU-5B1E7F3A-0c2d-4e8f-9a6b-1d3c5e7f9a0b".into())),
        device("", CardId::InFile { file: "/etc/linkmap/demo.json".into(), id: "accel0".into() }),
        node("fuse", &[]),
        node("ttyUSB0", &["usb 0403:6001 A1/1.0/ttyUSB", "usb 0403:6001 A1 1-2/1.0/ttyUSB"]),
        card.part("amdgpu_xcp_0".into(), part(PartKind::Partition, 1)),
        card.part(
            "MIG-0a1b2c3d-1111-5222-8333-444455556666".into(),
            Part { kind: PartKind::Partition, index: 8, count: 0 },
        ),
    ];
    assert_eq!(
        names(devices),
        linkmap_tests::read(linkmap_tests::testdata("formats/dra-device-names-v1.txt")).lines().collect_vec()
    );
}

#[test]
fn a_node_is_named_after_its_hardware_unless_another_has_the_same() {
    let before = names([node("ttyUSB0", &["usb A"]), node("ttyUSB1", &["usb B"])]);
    assert_eq!(names([node("ttyUSB1", &["usb A"]), node("ttyUSB0", &["usb B"])]), before);
    assert!(names([node("i2c-1", &["pci A/i2c"]), node("i2c-2", &["pci A/i2c"])]).iter().all_unique());
}

#[test]
fn any_ids_give_distinct_dns_labels() {
    let mut rng = fastrand::Rng::with_seed(1);
    let label = regex::Regex::new("^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$").unwrap();
    for _ in 0..300 {
        let start = "x".repeat(*rng.choice(&[0, 0, 49, 70]).unwrap());
        let id = |_| {
            start.clone()
                + &(0..rng.usize(..4))
                    .filter_map(|_| rng.choice(['a', 'A', '1', '-', '.', '/', 'é', '\n']))
                    .join("")
        };
        let ids = (0..20).map(id).unique().collect_vec();
        let in_file = |id: &String| CardId::InFile { file: "f".into(), id: id.clone() };
        let devices = ids.iter().flat_map(|id| {
            [node(id, &[]), device(id, in_file(id)), device(id, CardId::Uuid(format!("GPU-{id}")))]
        });
        let names = names(devices.collect_vec());
        assert!(names.iter().all(|name| label.is_match(name)) && names.iter().all_unique(), "{names:?}");
    }
}

#[test]
fn a_slices_name_is_valid_for_the_longest_node_name() {
    assert_eq!(slice_name("node-1.example"), "node-1.example-linkmap");
    assert_eq!(slice_name(&"n".repeat(245)).len(), 253);
    assert_ne!(slice_name(&"n".repeat(246)), slice_name(&"n".repeat(253)));
    assert!(slice_name(&"n".repeat(246)).len() <= 253);
}
