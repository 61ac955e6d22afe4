//! Tells which device a path under /dev leads to, whatever it is called. No device is opened.

use std::{
    fs::Metadata,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
    time::UNIX_EPOCH,
};

use itertools::Itertools;
use rustix::fs::{major, minor};

use crate::{host::Host, pci::attribute};

const MAX_LINKS: usize = 40;
/// Devices of this major number, such as /dev/zero, have no hardware that two nodes could share.
const MEMORY_DEVICES: u32 = 1;

/// These sysfs files tell the nodes of one device apart: a camera's, a disk's, or a serial adapter's.
const POSITIONS: [&str; 3] = ["index", "partition", "device/port_number"];

/// Describes what a host path leads to.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceNode {
    pub path: String,
    /// Holds the host path with every link resolved.
    pub target: String,
    /// Holds its device number, by which a container opens it, or else its inode. A rename changes neither.
    pub number: String,
    /// Names the hardware behind it by its serial number and by its port, which a new device number does not change.
    pub hardware: Vec<String>,
}

impl DeviceNode {
    /// Describes a host path, unless it leads nowhere. It does not read sysfs, which can block.
    pub fn resolve(host: &Host, path: &str) -> Option<Self> {
        let mut target = host.path(path);
        for _ in 0..MAX_LINKS {
            let Ok(next) = target.read_link() else { break };
            // An absolute link means the host's root, and not that of this container.
            target = if next.is_absolute() { host.path(next.to_str()?) } else { target.parent()?.join(next) };
        }
        let target = target.canonicalize().ok()?;
        let number = number(&target.metadata().ok()?);
        let target = Path::new("/").join(target.strip_prefix(&host.root).unwrap_or(&target));
        Some(Self {
            path: path.to_owned(),
            target: target.to_string_lossy().into_owned(),
            number,
            hardware: Vec::new(),
        })
    }

    /// Adds what sysfs says of the hardware.
    pub fn with_hardware(self, host: &Host) -> Self {
        let has_entry = !self.number.starts_with("inode");
        let hardware = has_entry.then(|| hardware(&host.path("sys/dev").join(&self.number))).flatten();
        Self { hardware: hardware.unwrap_or_default(), ..self }
    }

    /// Lists all that the node can be recognised by.
    pub fn ids(&self) -> impl Iterator<Item = &String> {
        [&self.path, &self.target, &self.number].into_iter().chain(&self.hardware)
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

/// Names the USB or PCI device above a node's sysfs directory, and which of its nodes this is.
fn hardware(directory: &Path) -> Option<Vec<String>> {
    let directory = directory.canonicalize().ok()?;
    let with_file = |file| directory.ancestors().find(|path| path.join(file).exists());
    let parent = with_file("idVendor").or_else(|| with_file("vendor"))?;
    let (place, read) = (parent.file_name()?.to_str()?, |file| attribute::<String>(parent.join(file)));
    let devices = match (read("idVendor").zip(read("idProduct")), read("serial")) {
        // Cheap adapters all have one serial number, and only the port tells them apart.
        (Some((vendor, product)), Some(serial)) => {
            vec![
                format!("usb {vendor}:{product} {serial}"),
                format!("usb {vendor}:{product} {serial} {place}"),
            ]
        }
        (Some((vendor, product)), None) => vec![format!("usb {vendor}:{product} {place}")],
        (None, _) => vec![format!("pci {place}")],
    };
    // A disk's letters change too, so its name is left out.
    let below = directory.strip_prefix(parent).ok()?.iter().filter_map(|part| part.to_str());
    let below = below.take_while_inclusive(|part| *part != "block").map(lasting_part).join("/");
    let position = POSITIONS.iter().find_map(|file| attribute::<u32>(directory.join(file)));
    let position = position.map(|position| format!("/{position}")).unwrap_or_default();
    Some(devices.iter().map(|device| format!("{device}/{below}{position}")).collect())
}

/// Returns the part of a sysfs directory's name that stays the same when its device is plugged in again.
fn lasting_part(name: &str) -> &str {
    match name.split(':').collect_vec()[..] {
        // This is a HID device, as in 0003:046D:0825.0005, which ends in a counter.
        [_, _, last] => last.split('.').next().unwrap_or(last),
        // This is a USB interface, as in 1-2:1.0, or a SCSI unit, as in 6:0:0:1.
        [_, .., last] => last,
        _ => name.trim_end_matches(|c: char| c.is_ascii_digit()),
    }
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
        let linked = DeviceNode::resolve(&host, "/dev/a").unwrap();
        assert_eq!(linked.target, "/dev/video0");

        fs::rename(host.path("dev/video0"), host.path("dev/video5")).unwrap();
        assert_eq!(DeviceNode::resolve(&host, "/dev/video5").unwrap().number, linked.number);
        assert_eq!(["/dev/a", "/dev/loop"].map(|path| DeviceNode::resolve(&host, path)), [None, None]);
        assert_eq!(number(&Path::new("/dev/tty").metadata().unwrap()), "char/5:0");
    }

    #[test]
    fn hardware_keeps_its_name_under_a_new_number_and_by_its_serial_in_another_port() {
        let root = tempfile::tempdir().unwrap();
        let name = |device: &str, files: &[(&str, &str)], below: &str| {
            let device = root.path().join(device);
            fs::create_dir_all(device.join(below)).unwrap();
            files.iter().for_each(|(file, text)| fs::write(device.join(file), text).unwrap());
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
            (name("0000:3b:00.0", &[("vendor", "0x1da3")], "accel/accel2"), "pci 0000:3b:00.0/accel/accel"),
            (name("virtual", &[], "block/loop0"), ""),
        ] {
            assert_eq!(found.unwrap_or_default().join(", "), expected);
        }
    }
}
