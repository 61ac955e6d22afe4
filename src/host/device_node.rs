//! Tells which device a path under /dev leads to, whatever it is called. No device is opened.

use std::{
    fs::Metadata,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use itertools::Itertools;
use rustix::fs::{major, minor};

use crate::{
    host::{Host, list_numbered, sysfs::attribute},
    model::DeviceNode,
};

/// Devices of this major number, such as /dev/zero, have no hardware that two nodes could share.
const MEMORY_DEVICES: u32 = 1;

/// These sysfs files tell the nodes of one device apart: a camera's, a disk's, a serial adapter's or a keyboard's.
const POSITIONS: [&str; 4] = ["index", "partition", "device/port_number", "device/name"];
/// In these names the device's number comes first and the node's after it, as in pcmC1D0c, dvb0.demux0 or nvme1n1.
const NUMBERED_FIRST: [&str; 7] = ["pcmC", "hwC", "midiC", "umpC", "dvb", "nvme", "ng"];

impl Host {
    /// Describes what a host path leads to, if anything. It does not read sysfs, which can block.
    pub fn device_node(&self, path: &str) -> Option<DeviceNode> {
        let target = self.resolve(path);
        let number = number(&target.metadata().ok()?);
        let target = Path::new("/").join(target.strip_prefix(&self.root).unwrap_or(&target));
        let target = target.to_string_lossy().into_owned();
        Some(DeviceNode { path: path.to_owned(), target, number, ..DeviceNode::default() })
    }

    /// Returns what a node's path leads to now, if that is in /dev and has become another device.
    pub fn moved(&self, node: &DeviceNode) -> Option<DeviceNode> {
        let now = node.path.starts_with("/dev/").then(|| self.device_node(&node.path))?;
        now.filter(|now| now.number != node.number)
    }

    /// Adds what sysfs says of a node's hardware.
    pub fn with_hardware(&self, node: DeviceNode) -> DeviceNode {
        if node.number.starts_with("inode") {
            return node;
        }
        let Ok(directory) = self.path("sys/dev").join(&node.number).canonicalize() else { return node };
        let sysfs = accessed_directory(&directory);
        let sysfs = sysfs.strip_prefix(&self.root).unwrap_or(&sysfs).to_owned();
        DeviceNode { hardware: hardware(&directory), sysfs: Some(sysfs), ..node }
    }
}

/// Spells a device number as the path below /sys/dev, such as `char/188:0`.
fn number(file: &Metadata) -> String {
    let (major, minor) = (major(file.rdev()), minor(file.rdev()));
    if file.file_type().is_block_device() {
        format!("block/{major}:{minor}")
    } else if file.file_type().is_char_device() && major != MEMORY_DEVICES {
        format!("char/{major}:{minor}")
    } else {
        // A filesystem may give a deleted file's inode to the next one.
        let born =
            file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        format!("inode/{}:{}:{}", file.dev(), file.ino(), born.as_nanos())
    }
}

/// Lists the names that a node's sysfs directory gives its hardware.
fn hardware(directory: &Path) -> Vec<String> {
    disk_name(directory).into_iter().chain(bus_names(directory).into_iter().flatten()).collect()
}

/// Returns the directory of all that the node with this sysfs directory gives access to.
fn accessed_directory(directory: &Path) -> PathBuf {
    let directory = under_controller(directory).unwrap_or(directory.into());
    let parent = directory.parent().unwrap_or(&directory);
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let accessed = match (
        name(parent).trim_end_matches(|c: char| c.is_ascii_digit()),
        name(&directory).strip_prefix("ng"),
    ) {
        // A card's nodes each give all of it, but not the buses of its connectors, which lie below one of them.
        ("drm", _) => parent.join("card"),
        ("scsi_generic" | "scsi_tape" | "bsg" | "hidraw", _) => parent.parent().unwrap_or(parent).into(),
        ("input", _) if !parent.ends_with("input") => parent.into(),
        ("nvme", Some(namespace)) => parent.join(format!("nvme{namespace}")),
        _ => directory.clone(),
    };
    let hub = ancestor_with(&directory, "idVendor").and_then(Path::parent);
    hub.and_then(|hub| accessed.strip_prefix(hub).ok()).unwrap_or(&accessed).into()
}

/// Places an NVMe namespace below its first controller. Under native multipath, sysfs has it in a subsystem instead.
fn under_controller(directory: &Path) -> Option<PathBuf> {
    let subsystem = directory
        .ancestors()
        .find(|path| path.parent().is_some_and(|all| all.ends_with("nvme-subsystem")))?;
    let controller = list_numbered(subsystem, "nvme").ok()?.into_iter().min()?;
    Some(
        subsystem
            .join(format!("nvme{controller}"))
            .canonicalize()
            .ok()?
            .join(directory.strip_prefix(subsystem).ok()?),
    )
}

/// Returns the nearest sysfs directory, from this one up, that has this file.
fn ancestor_with<'a>(directory: &'a Path, file: &str) -> Option<&'a Path> {
    directory.ancestors().take_while(|path| !path.ends_with("sys")).find(|path| path.join(file).exists())
}

/// Names a disk, or a partition of one, by its WWID. An NVMe disk may have no PCI device above it, and a SAS disk
/// returns at another SCSI address.
fn disk_name(directory: &Path) -> Option<String> {
    let partition = attribute::<u32>(directory.join("partition"));
    let disk = if partition.is_some() { directory.parent()? } else { directory };
    let wwid = ["wwid", "device/wwid"].iter().find_map(|file| attribute::<String>(disk.join(file)));
    Some(format!("disk {}/{}", wwid.filter(|wwid| !wwid.is_empty())?, partition.unwrap_or(0)))
}

/// Names the USB or PCI device above a node's sysfs directory, and which of its nodes this is.
fn bus_names(directory: &Path) -> Option<Vec<String>> {
    let parent = ancestor_with(directory, "idVendor").or_else(|| ancestor_with(directory, "vendor"))?;
    let place = parent.file_name()?.to_str()?;
    let read = |file| attribute::<String>(parent.join(file));
    let usb =
        read("idVendor").zip(read("idProduct")).map(|(vendor, product)| format!("usb {vendor}:{product}"));
    let devices = match (usb, read("serial")) {
        // Cheap adapters all have one serial number, and only the port tells them apart.
        (Some(usb), Some(serial)) => vec![format!("{usb} {serial}"), format!("{usb} {serial} {place}")],
        (Some(usb), None) => vec![format!("{usb} {place}")],
        (None, _) => vec![format!("pci {place}")],
    };
    // A disk's letters change too, so its name is left out.
    let below = directory.strip_prefix(parent).ok()?.iter().filter_map(|part| part.to_str());
    let below = below.take_while_inclusive(|part| *part != "block").map(lasting_part).join("/");
    let position = POSITIONS.iter().find_map(|file| attribute::<String>(directory.join(file)));
    let position = position.map(|position| format!("/{position}")).unwrap_or_default();
    Some(devices.iter().map(|device| format!("{device}/{below}{position}")).collect())
}

/// Returns the part of a sysfs directory's name that stays the same when its device is plugged in again.
fn lasting_part(name: &str) -> String {
    let is_digit = |c: char| c.is_ascii_digit();
    if let Some(start) = NUMBERED_FIRST.iter().find(|&start| name.starts_with(start)) {
        return format!("{start}{}", name[start.len()..].trim_start_matches(is_digit));
    }
    let part = match name.split(':').collect_vec()[..] {
        // This is a HID device, as in 0003:046D:0825.0005, which ends in a counter.
        [_, _, last] => last.split('.').next().unwrap_or(last),
        // This is a USB interface, as in 1-2:1.0, or a SCSI unit, as in 6:0:0:1.
        [_, .., last] => last,
        _ => name.trim_end_matches(is_digit),
    };
    part.into()
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn links_are_followed_within_the_root_and_a_rename_keeps_the_number() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::new(root.path()).unwrap();
        fs::create_dir(host.path("dev")).unwrap();
        fs::write(host.path("dev/video0"), "").unwrap();
        for (link, target) in [("dev/a", "b"), ("dev/b", "/dev/video0"), ("dev/loop", "loop")] {
            symlink(target, host.path(link)).unwrap();
        }
        let linked = host.device_node("/dev/a").unwrap();
        assert_eq!(linked.target, "/dev/video0");

        fs::rename(host.path("dev/video0"), host.path("dev/video5")).unwrap();
        assert_eq!(host.device_node("/dev/video5").unwrap().number, linked.number);
        assert_eq!(["/dev/a", "/dev/loop"].map(|path| host.device_node(path)), [None, None]);
        assert_eq!(number(&Path::new("/dev/tty").metadata().unwrap()), "char/5:0");
    }

    #[test]
    fn nodes_overlap_if_they_lead_to_the_same_hardware_and_not_if_they_are_only_neighbours() {
        let root = tempfile::tempdir().unwrap();
        let sys = root.path().canonicalize().unwrap().join("sys");
        fs::create_dir_all(sys.join("nvme-subsystem/nvme-subsys1")).unwrap();
        fs::create_dir_all(sys.join("nvme/nvme1")).unwrap();
        symlink("../../nvme/nvme1", sys.join("nvme-subsystem/nvme-subsys1/nvme1")).unwrap();
        for (a, b, overlap) in [
            ("drm/card0", "drm/renderD128", true),
            ("drm/card0", "drm/card0/card0-DP-1/i2c-5/i2c-dev/i2c-5", false),
            ("0:0:1:0/scsi_tape/st0", "0:0:1:0/scsi_tape/nst0", true),
            ("0:0:1:0/bsg/0:0:1:0", "0:0:1:0/block/sda/sda1", true),
            ("0:0:1:0/scsi_generic/sg1", "0:0:2:0/block/sdb", false),
            ("0:0:1:0/block/sda/sda1", "0:0:1:0/block/sda/sda2", false),
            ("nvme/nvme0/ng0n1", "nvme/nvme0/nvme0n1/nvme0n1p1", true),
            ("nvme/nvme0/ng0n2", "nvme/nvme0/nvme0n1", false),
            ("nvme/nvme1", "nvme-subsystem/nvme-subsys1/nvme1n1", true),
            ("nvme-subsystem/nvme-subsys1/ng1n1", "nvme-subsystem/nvme-subsys1/nvme1n1", true),
            ("hid/input/input9/event4", "hid/input/input9/js0", true),
            ("hid/input/input9/event4", "hid/input/input10/event5", false),
            ("hid/input/input9/event4", "hid/hidraw/hidraw0", true),
            ("virtual/input/mice", "virtual/input/input3/event3", false),
        ] {
            let [first, second] = [a, b].map(|path| accessed_directory(&sys.join(path)));
            assert_eq!(first.starts_with(&second) || second.starts_with(&first), overlap, "{a} and {b}");
        }
    }

    #[test]
    fn hardware_keeps_its_name_under_a_new_number_and_by_its_serial_in_another_port() {
        let root = tempfile::tempdir().unwrap();
        let name = |device: &str, files: &[(&str, &str)], below: &str| {
            let device = root.path().join("sys").join(device);
            fs::create_dir_all(device.join(below)).unwrap();
            for (file, text) in files {
                fs::create_dir_all(device.join(file).parent().unwrap()).unwrap();
                fs::write(device.join(file), text).unwrap();
            }
            hardware(&device.join(below))
        };
        let stick = [("idVendor", "1cf1\n"), ("idProduct", "0030\n"), ("serial", "DE1\n")];
        for (found, expected) in [
            (
                name("usb1/1-2", &stick, "1-2:1.0/tty/ttyACM0"),
                "usb 1cf1:0030 DE1/1.0/tty/ttyACM, usb 1cf1:0030 DE1 1-2/1.0/tty/ttyACM",
            ),
            (
                name("usb1/1-3", &stick, "1-3:1.0/tty/ttyACM1"),
                "usb 1cf1:0030 DE1/1.0/tty/ttyACM, usb 1cf1:0030 DE1 1-3/1.0/tty/ttyACM",
            ),
            (
                name("usb1/1-4", &stick[..2], "1-4:1.1/ttyUSB7/tty/ttyUSB7"),
                "usb 1cf1:0030 1-4/1.1/ttyUSB/tty/ttyUSB",
            ),
            (
                name("usb1/1-4", &[("1-4:1.0/video4linux/video3/index", "1")], "1-4:1.0/video4linux/video3"),
                "usb 1cf1:0030 1-4/1.0/video4linux/video/1",
            ),
            (
                name("usb1/1-4", &[], "1-4:1.2/0003:1CF1:0030.000A/hidraw/hidraw4"),
                "usb 1cf1:0030 1-4/1.2/0030/hidraw/hidraw",
            ),
            (
                name(
                    "usb1/1-4",
                    &[
                        ("1-4:1.3/host6/target6:0:0/6:0:0:1/vendor", "Generic"),
                        ("1-4:1.3/host6/target6:0:0/6:0:0:1/block/sdb/sdb2/partition", "2"),
                    ],
                    "1-4:1.3/host6/target6:0:0/6:0:0:1/block/sdb/sdb2",
                ),
                "usb 1cf1:0030 1-4/1.3/host/0/1/block/2",
            ),
            (
                name("usb1/1-4", &[], "1-4:1.0/sound/card2/pcmC2D1c"),
                "usb 1cf1:0030 1-4/1.0/sound/card/pcmCD1c",
            ),
            (name("usb1/1-4", &[], "dvb/dvb3.frontend0"), "usb 1cf1:0030 1-4/dvb/dvb.frontend0"),
            (
                name(
                    "usb1/1-4",
                    &[("1-4:1.4/input/input9/event5/device/name", "Keys")],
                    "1-4:1.4/input/input9/event5",
                ),
                "usb 1cf1:0030 1-4/1.4/input/input/event/Keys",
            ),
            (name("0000:3b:00.0", &[("vendor", "0x1da3")], "accel/accel2"), "pci 0000:3b:00.0/accel/accel"),
            (name("0000:3b:00.0", &[], "nvme/nvme4/nvme4n2"), "pci 0000:3b:00.0/nvme/nvme/nvmen2"),
            (name("nvme-subsys4/nvme4n2", &[("wwid", "eui.01")], ""), "disk eui.01/0"),
            (
                name("block/sdc", &[("device/wwid", "naa.50"), ("sdc3/partition", "3")], "sdc3"),
                "disk naa.50/3",
            ),
            (name("virtual", &[], "block/loop0"), ""),
        ] {
            assert_eq!(found.join(", "), expected);
        }
    }
}
