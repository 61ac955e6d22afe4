//! Fakes /sys and /dev for Intel's cards.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use crate::{pci::Function, write, xpum::pci_address};

#[derive(Clone, Debug)]
pub struct Gpu {
    /// The N of cardN.
    pub number: u32,
    pub address: String,
    pub numa: i32,
    pub driver: &'static str,
    pub vendor: &'static str,
    pub tiles: u32,
    /// The directory below sys/ of the port that it is on, unless that is the usual one.
    pub port: Option<String>,
}

/// Makes four Max 1100 at the addresses of `xpum::Node`, whose card numbers are out of PCI order.
pub fn four_max_1100() -> [Gpu; 4] {
    [(0, 3), (1, 4), (2, 10), (3, 1)].map(|(position, number)| Gpu::new(position, number))
}

fn link(path: PathBuf, target: impl AsRef<Path>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    symlink(target, path).unwrap();
}

impl Gpu {
    pub fn new(position: u32, number: u32) -> Self {
        Self {
            number,
            address: pci_address(position),
            numa: position as i32 / 2,
            driver: "i915",
            vendor: "0x8086",
            tiles: 1,
            port: None,
        }
    }

    pub fn nodes(&self) -> [String; 2] {
        [format!("card{}", self.number), format!("renderD{}", 160 - self.number)]
    }

    /// Returns its directory below sys/.
    fn place(&self) -> String {
        let numa = self.numa.max(0);
        let usual = format!("devices/pci0000:0{numa}/0000:0{numa}:01.0");
        format!("{}/{}", self.port.as_ref().unwrap_or(&usual), self.address)
    }

    pub fn directory(&self, root: &Path) -> PathBuf {
        root.join("sys").join(self.place())
    }

    /// Writes both trees, with plain files as nodes.
    pub fn plug(&self, root: &Path) {
        self.write_sysfs(root);
        self.write_dev(root, |path| write(path, ""));
    }

    /// Plugs it into a PCIe switch of its own. It returns its upstream port, below which it has a bridge inside.
    pub fn plug_into_switch(self, root: &Path) -> Function {
        let at = |device: u32| format!("0002:{:02x}:{device:02x}.0", self.number);
        let upstream = Function::switch(root, self.number).port(0).add(&at(0), self.vendor);
        let inner = upstream.add(&at(1), self.vendor);
        Self { port: Some(inner.place.clone()), ..self.clone() }.plug(root);
        // As on an Arc card, the link inside has one slow lane.
        inner.add(&self.address, self.vendor).set_lanes(1).set("current_link_speed", "2.5 GT/s PCIe");
        upstream
    }

    /// Removes what `plug` wrote.
    pub fn unplug(&self, root: &Path) {
        std::fs::remove_dir_all(self.directory(root)).unwrap();
        let nodes = self.nodes().into_iter().zip(["card", "render"]).flat_map(|(node, kind)| {
            [
                format!("sys/class/drm/{node}"),
                format!("dev/dri/{node}"),
                format!("dev/dri/by-path/pci-{}-{kind}", self.address),
            ]
        });
        for path in nodes.chain([format!("sys/bus/pci/devices/{}", self.address)]) {
            std::fs::remove_file(root.join(path)).unwrap();
        }
    }

    pub fn write_dev(&self, root: &Path, make_node: impl Fn(&Path)) {
        for (node, kind) in self.nodes().iter().zip(["card", "render"]) {
            link(root.join(format!("dev/dri/by-path/pci-{}-{kind}", self.address)), format!("../{node}"));
            make_node(&root.join("dev/dri").join(node));
        }
    }

    pub fn write_sysfs(&self, root: &Path) {
        let (directory, card) = (self.directory(root), format!("card{}", self.number));
        let product = if self.tiles > 1 { "0x0bd5" } else { "0x0bda" };
        for (name, value) in
            [("vendor", self.vendor), ("device", product), ("numa_node", &self.numa.to_string())]
        {
            write(directory.join(name), format!("{value}\n"));
        }
        link(directory.join("driver"), format!("../../../../bus/pci/drivers/{}", self.driver));
        for tile in 0..self.tiles {
            let place = if self.driver == "xe" {
                format!("tile{tile}/gt{tile}")
            } else {
                format!("drm/{card}/gt/gt{tile}")
            };
            write(directory.join(place).join("id"), "");
        }
        if self.driver == "i915" {
            write(
                directory.join(format!("drm/{card}/lmem_total_bytes")),
                format!("{}\n", (48_u64 << 30) * u64::from(self.tiles)),
            );
        }
        link(directory.join("drm/controlD65"), &card);
        link(root.join("sys/bus/pci/devices").join(&self.address), format!("../../../{}", self.place()));
        for node in self.nodes() {
            link(directory.join(format!("drm/{node}/device")), format!("../../../{}", self.address));
            link(root.join("sys/class/drm").join(&node), format!("../../{}/drm/{node}", self.place()));
        }
    }

    /// Does what the kernel does when a virtual function is enabled.
    pub fn plug_function(&self, root: &Path, index: u32, number: u32) {
        let function =
            Self { number, address: self.address.replace(".0", &format!(".{}", index + 1)), ..self.clone() };
        function.write_sysfs(root);
        link(function.directory(root).join("physfn"), format!("../{}", self.address));
        link(self.directory(root).join(format!("virtfn{index}")), format!("../{}", function.address));
        function.write_dev(root, |path| write(path, ""));
    }
}
