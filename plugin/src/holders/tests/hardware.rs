//! Simulates the devices of a node as real files, and knows which physical device each name stands for.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use fastrand::Rng;
use itertools::Itertools;
use linkmap_tests::{intel::Gpu, write};
use serde_json::json;

/// Says how a device shows itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// It has a numbered node, and a link to that.
    Stick,
    /// It has a numbered node, and an entry in a topology file.
    Described,
    /// It is the Intel card of two tiles at this place on the bus.
    Card(u32),
}

/// Describes a device that is plugged in.
#[derive(Clone, Debug, PartialEq)]
pub struct Plugged {
    /// Tells it from every other. Only a card can be known again after a replug, so the others then get a new one.
    pub serial: u32,
    pub kind: Kind,
    pub number: u32,
    /// The name of its link, or its id in the file.
    pub name: String,
}

pub struct Hardware {
    pub root: PathBuf,
    pub plugged: Vec<Plugged>,
    next_serial: u32,
}

const NUMBERS: u32 = 4;
const CARDS: u32 = 3;

impl Plugged {
    /// Returns the host path of its node.
    pub fn node(&self) -> String {
        match self.kind {
            Kind::Stick => format!("/dev/tty{}", self.number),
            Kind::Described => format!("/dev/accel{}", self.number),
            Kind::Card(_) => format!("/dev/dri/card{}", self.number),
        }
    }

    /// Returns the host path that a container is given.
    pub fn path(&self) -> String {
        if self.kind == Kind::Stick { format!("/dev/{}", self.name) } else { self.node() }
    }

    /// Returns the id that its source gives it.
    pub fn id(&self) -> String {
        if matches!(self.kind, Kind::Card(_)) { format!("card{}", self.number) } else { self.name.clone() }
    }
}

impl Hardware {
    pub fn new(root: &Path) -> Self {
        let hardware = Self { root: root.into(), plugged: Vec::new(), next_serial: CARDS };
        write(hardware.path("/dev/control"), "");
        hardware.write_file();
        hardware
    }

    /// Plugs, unplugs, renames or renumbers one device, or replugs two so that they swap numbers.
    pub fn change(&mut self, rng: &mut Rng) -> String {
        let (action, at) = (rng.u8(..7), rng.choice(0..self.plugged.len()));
        let description = match at.filter(|_| action >= 2) {
            None => {
                let kind =
                    rng.choice([Kind::Stick, Kind::Described, Kind::Card(rng.clone().u32(..CARDS))]).unwrap();
                format!("plug {:?}", self.plug(rng, kind, None))
            }
            Some(at) if action == 2 => format!("unplug {:?}", self.unplug(at)),
            Some(at) if action == 3 => format!("rename {:?}", self.rename(rng, at, true)),
            Some(at) if action == 4 => format!("move {:?}", self.rename(rng, at, false)),
            Some(at) => {
                let mut gone = vec![self.unplug(at)];
                let other = self.plugged.iter().position(|other| is_alike(other.kind, gone[0].kind));
                gone.extend(other.filter(|_| action == 6).map(|at| self.unplug(at)));
                format!(
                    "replug {:?}",
                    gone.into_iter().map(|old| self.plug(rng, old.kind, Some(old.name))).collect_vec()
                )
            }
        };
        self.write_file();
        description
    }

    /// Returns the device that a host path leads to.
    pub fn behind(&self, path: &str) -> Option<&Plugged> {
        self.plugged.iter().find(|device| [device.path(), device.node()].iter().any(|known| known == path))
    }

    fn plug(&mut self, rng: &mut Rng, kind: Kind, name: Option<String>) -> Option<Plugged> {
        let serial = if let Kind::Card(position) = kind { position } else { self.next_serial };
        self.next_serial += 1;
        let (number, name) = (self.free_number(rng, kind)?, name.or_else(|| self.free_name(rng, kind))?);
        let device = Plugged { serial, kind, number, name };
        if self.plugged.iter().any(|other| other.serial == serial) {
            return None;
        }
        match kind {
            Kind::Card(position) => card(position, number).plug(&self.root),
            Kind::Stick | Kind::Described => write(self.path(&device.node()), ""),
        }
        self.link(&device);
        self.plugged.push(device.clone());
        Some(device)
    }

    fn unplug(&mut self, at: usize) -> Plugged {
        let device = self.plugged.remove(at);
        match device.kind {
            Kind::Card(position) => card(position, device.number).unplug(&self.root),
            _ => [device.path(), device.node()]
                .iter()
                .dedup()
                .for_each(|path| fs::remove_file(self.path(path)).unwrap()),
        }
        device
    }

    /// Gives a device another name, or else its node another number, while it stays plugged in.
    fn rename(&mut self, rng: &mut Rng, at: usize, is_name: bool) -> Option<Plugged> {
        let old = Some(self.plugged[at].clone()).filter(|old| !matches!(old.kind, Kind::Card(_)))?;
        let new = match is_name {
            true => Plugged { name: self.free_name(rng, old.kind)?, ..old.clone() },
            false => Plugged { number: self.free_number(rng, old.kind)?, ..old.clone() },
        };
        if old.kind == Kind::Stick {
            fs::remove_file(self.path(&old.path())).unwrap();
        }
        fs::rename(self.path(&old.node()), self.path(&new.node())).unwrap();
        self.link(&new);
        self.plugged[at] = new.clone();
        Some(new)
    }

    fn link(&self, device: &Plugged) {
        if device.kind == Kind::Stick {
            symlink(device.node(), self.path(&device.path())).unwrap();
        }
    }

    fn free_number(&self, rng: &mut Rng, kind: Kind) -> Option<u32> {
        let is_free = |number: &u32| {
            !self.plugged.iter().any(|other| is_alike(other.kind, kind) && other.number == *number)
        };
        rng.choice((0..NUMBERS).filter(is_free).collect_vec())
    }

    fn free_name(&self, rng: &mut Rng, kind: Kind) -> Option<String> {
        let names = match kind {
            Kind::Stick => ["a0", "a1", "b0", "b1"],
            Kind::Described => ["x0", "x1", "x2", "x3"],
            Kind::Card(_) => return Some(String::new()),
        };
        rng.choice(
            names.iter().filter(|name| self.plugged.iter().all(|other| other.name != **name)).collect_vec(),
        )
        .map(|name| name.to_string())
    }

    /// Writes the topology file. Its first device is never plugged in, and so the control node is always shared.
    fn write_file(&self) {
        let described = self.plugged.iter().filter(|device| device.kind == Kind::Described);
        let devices =
            described.map(|device| json!({"id": device.name, "paths": ["/dev/control", device.node()]}));
        let missing = json!({"id": "missing", "paths": ["/dev/control", "/dev/missing"]});
        let devices = [missing].into_iter().chain(devices).collect_vec();
        write(self.root.join("topology.json"), json!({"version": 1, "devices": devices}).to_string());
    }

    pub fn path(&self, host_path: &str) -> PathBuf {
        self.root.join(&host_path[1..])
    }
}

fn is_alike(a: Kind, b: Kind) -> bool {
    std::mem::discriminant(&a) == std::mem::discriminant(&b)
}

fn card(position: u32, number: u32) -> Gpu {
    Gpu { tiles: 2, ..Gpu::new(position, number) }
}
