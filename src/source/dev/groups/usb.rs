//! Finds USB devices by their vendor, product and serial number.

use itertools::Itertools;

use super::config::UsbSpec;
use crate::{host::sysfs::attribute, model::DeviceNode, source::prelude::*};

const DEVICES: &str = "/sys/bus/usb/devices";
const NODES: &str = "/dev/bus/usb";

/// Returns the node of each device that matches, in the order of the `specs` and then by path.
pub fn find(
    host: &Host,
    specs: &[UsbSpec],
    watch: &mut PathWatch,
    scan: &mut Scan,
) -> Result<Vec<DeviceNode>> {
    // The times of sysfs do not show a new device, but those of /dev do.
    let buses = host.resolve(NODES);
    watch.add_once(&buses);
    list_directory(&buses)?.iter().for_each(|bus| watch.add_once(&buses.join(bus)));
    let directories =
        list_directory(host.path(DEVICES))?.into_iter().map(|name| host.path(DEVICES).join(name));
    let with_ids = directories.filter_map(|directory| {
        let id = |file| u16::from_str_radix(&attribute::<String>(directory.join(file))?, 16).ok();
        Some(((id("idVendor")?, id("idProduct")?), directory))
    });
    let by_ids = with_ids.into_group_map();

    let mut nodes = Vec::new();
    for UsbSpec { vendor, product, serial, has_number } in specs {
        let name = format!("the USB device {vendor:04x}:{product:04x}");
        let matches = by_ids.get(&(*vendor, *product)).into_iter().flatten().filter(|directory| {
            serial.as_ref().is_none_or(|serial| {
                attribute::<String>(directory.join("serial")).as_deref() == Some(serial.trim())
            })
        });
        let matches = matches.collect_vec();
        let first = nodes.len();
        for directory in &matches {
            let number = |file| attribute::<u32>(directory.join(file));
            let path = number("busnum")
                .zip(number("devnum"))
                .map(|(bus, device)| format!("{NODES}/{bus:03}/{device:03}"));
            match path.and_then(|path| host.device_node(&path)) {
                Some(node) => nodes.push(DeviceNode { sysfs: directory.file_name().map(Into::into), ..node }),
                None => scan.warnings.push(format!("{name} is skipped: it has no node under {NODES}")),
            }
        }
        nodes[first..].sort_by(|a: &DeviceNode, b| a.path.cmp(&b.path));
        if matches.is_empty() && (*vendor == 0 || *product == 0) {
            scan.warnings
                .push(format!("{name} is not plugged in. An entry needs both `vendor` and `product`"));
        } else if matches.is_empty() && *has_number {
            scan.warnings.push(format!(
                "{name} is not plugged in. An id without quotes is read as decimal; put hex digits in quotes"
            ));
        }
    }
    Ok(nodes)
}
