//! Fakes the files of AMD's driver, by the rules of Linux 6.12.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::write;

pub const KFD_NODES: &str = "sys/class/kfd/kfd/topology/nodes";
/// These are the links of four MI250X modules, as an engineer of AMD posted them in ROCm/rocm-systems issue 5763.
const MI250X: [(usize, usize, u32); 12] = [
    (0, 1, 4),
    (2, 3, 4),
    (4, 5, 4),
    (6, 7, 4),
    (0, 6, 2),
    (2, 4, 2),
    (0, 2, 1),
    (1, 3, 1),
    (1, 5, 1),
    (3, 7, 1),
    (4, 6, 1),
    (5, 7, 1),
];

/// Describes a node whose cards are in one hive. Card N has the render node 128 + 8N, and the primary node 8N.
pub struct Machine {
    root: PathBuf,
    cards: usize,
    links: Vec<(usize, usize, u32)>,
}

pub fn address(card: usize) -> String {
    format!("0000:{:02x}:00.0", 0xc1 + card)
}

impl Machine {
    pub fn mi250x(root: &Path) -> Self {
        let machine = Self { root: root.into(), cards: 8, links: MI250X.into() };
        (0..8).for_each(|card| machine.plug(card, "0x7408"));
        machine
    }

    /// Makes a full mesh of MI300X cards, with one mode for each.
    pub fn mi300x(root: &Path, modes: &[&str]) -> Self {
        let links = (0..modes.len()).flat_map(|b| (0..b).map(move |a| (a, b, 1))).collect();
        let machine = Self { root: root.into(), cards: modes.len(), links };
        for (card, mode) in modes.iter().enumerate() {
            machine.plug(card, "0x74a1");
            write(machine.file(card, "product_name"), "AMD Instinct MI300X OAM\n");
            write(machine.file(card, "current_memory_partition"), "NPS1\n");
            for index in 1..8 {
                let directory =
                    root.join(format!("sys/devices/platform/amdgpu_xcp_{}", 7 * card + index - 1));
                machine.add_nodes(&directory, 8 * card + index);
            }
            machine.set_mode(card, mode);
        }
        machine
    }

    /// Returns the path of a file in a card's PCI directory.
    pub fn file(&self, card: usize, name: &str) -> PathBuf {
        self.root.join("sys/bus/pci/devices").join(address(card)).join(name)
    }

    pub fn set_mode(&self, card: usize, mode: &str) {
        let count = 1 << ["SPX", "DPX", "QPX", "CPX"].iter().position(|known| *known == mode).unwrap();
        self.write_kfd(card, count);
        write(self.file(card, "current_compute_partition"), format!("{mode}\n"));
    }

    pub fn lanes(&self, a: usize, b: usize) -> u32 {
        self.links.iter().find(|link| (link.0, link.1) == (a.min(b), a.max(b))).map_or(0, |link| link.2)
    }

    fn hops(&self, a: usize, b: usize) -> u32 {
        if a == b { 0 } else { 2 - self.lanes(a, b).min(1) }
    }

    fn plug(&self, card: usize, device_id: &str) {
        write(self.root.join("dev/kfd"), "");
        write(self.file(card, "device"), format!("{device_id}\n"));
        write(self.file(card, "numa_node"), format!("{}\n", card / 4));
        write(self.file(card, "mem_info_vram_total"), format!("{}\n", 65_520_u64 << 20));
        write(self.file(card, "ras/umc_err_count"), "ue: 0\nce: 5\nde: 0\n");
        self.add_nodes(&self.file(card, ""), 8 * card);
        link(
            &self.root.join("sys/bus/pci/drivers/amdgpu").join(address(card)),
            &format!("../../devices/{}", address(card)),
        );

        // The hive has its members in the order of probing, which here is the reverse of theirs on the bus.
        let members = || (0..self.cards).rev();
        let first = self.cards - 1;
        if card != first {
            link(&self.file(card, "xgmi_hive_info"), &format!("../{}/xgmi_hive_info", address(first)));
        }
        for (member, number) in members().zip(1..).filter(|_| card == first) {
            link(
                &self.file(card, &format!("xgmi_hive_info/node{number}")),
                &format!("../../{}", address(member)),
            );
        }
        let table = |entry: &dyn Fn(usize) -> u32| {
            members().map(|peer| format!("{:02x} ", entry(peer))).collect::<String>() + "\n"
        };
        write(self.file(card, "xgmi_num_links"), table(&|peer| self.lanes(card, peer)));
        write(
            self.file(card, "xgmi_num_hops"),
            table(&|peer| if peer == card { 0 } else { 0x40 | self.hops(card, peer) }),
        );
        self.write_kfd(card, 1);
    }

    fn add_nodes(&self, directory: &Path, number: usize) {
        for name in [format!("card{number}"), format!("renderD{}", 128 + number)] {
            fs::create_dir_all(directory.join("drm").join(&name)).unwrap();
            write(self.root.join("dev/dri").join(name), "");
        }
    }

    /// Writes a card's nodes. Node 0 is the CPU.
    fn write_kfd(&self, card: usize, count: usize) {
        let node = |card: usize, index: usize| 1 + 8 * card + index;
        let directory = |index| self.root.join(KFD_NODES).join(node(card, index).to_string());
        write(
            self.root.join(KFD_NODES).join("0/properties"),
            "simd_count 0\nlocation_id 0\ndrm_render_minor 0\n",
        );
        (count..8).for_each(|index| drop(fs::remove_dir_all(directory(index))));
        for index in 0..count {
            write(
                directory(index).join("mem_banks/0/properties"),
                format!("size_in_bytes {}\n", (65_520 << 20) / count),
            );
            let (location, render) = ((0xc1 + card) << 8 | index, 128 + 8 * card + index);
            let text =
                format!("simd_count 416\nlocation_id {location}\ndomain 0\ndrm_render_minor {render}\n");
            write(directory(index).join("properties"), text);
        }
        for peer in 0..self.cards {
            // Each card has an xGMI link to the CPU too.
            let (to, hops, lanes) = if peer == card {
                (0, 1, 1)
            } else {
                (node(peer, 0), self.hops(card, peer), self.lanes(card, peer))
            };
            let [weight, least, most] = [15 * hops, 50_000 * lanes.min(1), 50_000 * lanes];
            let text = format!(
                "type 11\nnode_to {to}\nweight {weight}\nmin_bandwidth {least}\nmax_bandwidth {most}\n"
            );
            write(directory(0).join(format!("io_links/{peer}/properties")), text);
        }
    }
}

/// Removes what an unprivileged container cannot read: the files of every GPU's node in KFD.
pub fn hide_kfd(root: &Path) {
    for node in fs::read_dir(root.join(KFD_NODES)).unwrap().flatten().map(|entry| entry.path()) {
        if !crate::read(node.join("properties")).contains("simd_count 0\n") {
            fs::remove_dir_all(&node).unwrap();
            fs::create_dir(node).unwrap();
        }
    }
}

/// Writes a tree that a JSON object describes. Each key is a path, and each value a file's text or `{"link": target}`.
pub fn unpack(tree: &Value, root: &Path) {
    for (path, content) in tree.as_object().unwrap() {
        match content["link"].as_str() {
            Some(target) => link(&root.join(path), target),
            None => write(root.join(path), content.as_str().unwrap()),
        }
    }
}

fn link(path: &Path, target: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    symlink(target, path).unwrap();
}
