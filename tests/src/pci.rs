//! Fakes the PCI tree in /sys, with its links and RDMA devices.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use crate::write;

pub const BROADCOM: &str = "0x1000";

/// Represents the directory of one PCI function.
#[derive(Clone)]
pub struct Function {
    root: PathBuf,
    /// Its path below sys/.
    pub place: String,
}

/// Represents the directory of one RDMA device.
pub struct Rdma {
    pub function: Function,
    name: String,
}

fn link(path: PathBuf, target: impl AsRef<Path>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    drop(fs::remove_file(&path));
    symlink(target, path).unwrap();
}

impl Function {
    /// Returns the host bridge of a PCI domain.
    pub fn host_bridge(root: &Path, domain: u32) -> Self {
        Self { root: root.into(), place: format!("devices/pci{domain:04x}:00") }
    }

    /// Makes a PCIe switch below a root port of its own, and returns its upstream port.
    pub fn switch(root: &Path, number: u32) -> Self {
        let port = Self::host_bridge(root, 0).add(&format!("0000:00:{:02x}.0", number + 1), "0x8086");
        port.add(&format!("0000:{:02x}:00.0", 0xe0 + 2 * number), BROADCOM)
    }

    /// Adds one of a switch's downstream ports.
    pub fn port(&self, number: u32) -> Self {
        let bus = u32::from_str_radix(self.address().split(':').nth(1).unwrap(), 16).unwrap();
        self.add(&format!("0000:{:02x}:{number:02x}.0", bus + 1), BROADCOM)
    }

    /// Adds a function below this one, with 16 lanes at full speed.
    pub fn add(&self, address: &str, vendor: &str) -> Self {
        let function = Self { root: self.root.clone(), place: format!("{}/{address}", self.place) };
        function.set("vendor", vendor).set("power/runtime_status", "active");
        for kind in ["current", "max"] {
            function
                .set(&format!("{kind}_link_width"), 16)
                .set(&format!("{kind}_link_speed"), "16.0 GT/s PCIe");
        }
        link(self.root.join("sys/bus/pci/devices").join(address), format!("../../../{}", function.place));
        function
    }

    pub fn parent(&self) -> Self {
        Self { root: self.root.clone(), place: self.place.rsplit_once('/').unwrap().0.into() }
    }

    pub fn address(&self) -> &str {
        self.place.rsplit('/').next().unwrap()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.root.join("sys").join(&self.place).join(file)
    }

    pub fn set(&self, file: &str, value: impl ToString) -> &Self {
        write(self.path(file), value.to_string() + "\n");
        self
    }

    /// Sets the lanes of the link above it.
    pub fn set_lanes(&self, lanes: u32) -> &Self {
        self.parent().set("current_link_width", lanes);
        self.set("current_link_width", lanes)
    }

    /// Adds the RDMA device `mlx5_NUMBER` below this port, with one InfiniBand port that is up. Its node has the number
    /// that is 20 higher.
    pub fn add_rdma(&self, number: u32) -> Rdma {
        self.add(&format!("0001:{number:02x}:00.0"), "0x15b3").with_rdma(&format!("mlx5_{number}"), number)
    }

    /// Gives this function such a device under another name.
    pub fn with_rdma(&self, name: &str, number: u32) -> Rdma {
        let rdma = Rdma { function: self.clone(), name: name.into() };
        rdma.set("link_layer", "InfiniBand").set("counters/link_downed", 0).set_up(true);
        link(
            rdma.function.path(&format!("infiniband/{}/device", rdma.name)),
            format!("../../../{}", rdma.function.address()),
        );
        rdma.show();
        let verbs = format!("uverbs{}", number + 20);
        write(
            self.root.join(format!("sys/class/infiniband_verbs/{verbs}/ibdev")),
            format!("{}\n", rdma.name),
        );
        for node in [&verbs, "rdma_cm"].map(|node| self.root.join("dev/infiniband").join(node)) {
            write(node, "");
        }
        rdma
    }
}

impl Rdma {
    /// Returns the path of one of its port's files.
    pub fn path(&self, file: &str) -> PathBuf {
        self.function.path(&format!("infiniband/{}/ports/1/{file}", self.name))
    }

    pub fn set(&self, file: &str, value: impl ToString) -> &Self {
        write(self.path(file), value.to_string() + "\n");
        self
    }

    pub fn set_up(&self, is_up: bool) -> &Self {
        self.set("state", if is_up { "4: ACTIVE" } else { "1: DOWN" })
    }

    fn class_entry(&self) -> PathBuf {
        self.function.root.join("sys/class/infiniband").join(&self.name)
    }

    pub fn show(&self) {
        link(self.class_entry(), format!("../../{}/infiniband/{}", self.function.place, self.name));
    }

    /// Does what moving it into a pod's network namespace does.
    pub fn hide(&self) {
        fs::remove_file(self.class_entry()).unwrap();
    }

    /// Takes it off the bus.
    pub fn unplug(&self) {
        self.hide();
        fs::remove_file(self.function.root.join("sys/bus/pci/devices").join(self.function.address()))
            .unwrap();
    }
}

/// Puts each of the fake NVML's first cards on a switch of its own.
pub fn nvidia_cards<const N: usize>(root: &Path) -> [Function; N] {
    std::array::from_fn(|card| {
        let address = format!("0000:{:02x}:00.0", 0x1a + 0x10 * card);
        Function::switch(root, card as u32).port(0).add(&address, "0x10de")
    })
}

/// Adds an RDMA device to the switch that a card is on.
pub fn rdma_beside(card: &Function, number: u32) -> Rdma {
    card.parent().parent().port(8 + number).add_rdma(number)
}
