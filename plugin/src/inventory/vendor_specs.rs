//! Withholds the devices that their vendor's CDI spec does not name yet, since no container could start with one.
//!
//! NVIDIA's toolkit writes its spec at a boot, and not when a card's MIG layout changes.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use linkmap::{
    host::{Host, list_directory, text},
    source::Scan,
};
use serde::Deserialize;

/// Runtimes read this directory too, beside that for generated specs.
const STATIC_DIRECTORY: &str = "/etc/cdi";

#[derive(Default, Deserialize)]
struct Spec {
    kind: String,
    devices: Vec<SpecDevice>,
}

#[derive(Deserialize)]
struct SpecDevice {
    name: String,
}

/// Reads the node's specs, each again only once it has changed.
#[derive(Default)]
pub struct VendorSpecs {
    directories: Vec<PathBuf>,
    /// Maps a file's path, time and size to its spec.
    files: HashMap<(PathBuf, SystemTime, u64), Spec>,
}

impl VendorSpecs {
    pub fn new(cdi_dir: &Path, host: &Host) -> Self {
        Self { directories: vec![host.resolve(STATIC_DIRECTORY), cdi_dir.into()], ..Self::default() }
    }

    /// Withholds each device that the specs of its kind lack. If there is no such spec, the runtime may have one elsewhere.
    pub fn withhold_unnamed(&mut self, scan: &mut Scan) {
        let mut devices = scan.resources.iter().flat_map(|resource| &resource.devices);
        if devices.all(|device| device.edits.cdi_devices.is_empty()) {
            return;
        }
        self.refresh();
        let devices = scan.resources.iter_mut().flat_map(|resource| &mut Arc::make_mut(resource).devices);
        for device in devices.filter(|device| device.info.healthy) {
            if let Some(name) = device.edits.cdi_devices.iter().find(|name| self.lacks(name)) {
                let reason = format!("no CDI spec has {name}; generate the vendor's spec again");
                scan.warnings.push(format!("{} is withheld: {reason}", device.info.id));
                device.withhold(reason);
            }
        }
    }

    fn lacks(&self, full_name: &str) -> bool {
        let (kind, name) = full_name.split_once('=').unwrap_or_default();
        let mut specs = self.files.values().filter(|spec| spec.kind == kind).peekable();
        specs.peek().is_some() && specs.flat_map(|spec| &spec.devices).all(|device| device.name != name)
    }

    fn refresh(&mut self) {
        let paths = self.directories.iter().flat_map(|directory| {
            let names = list_directory(directory).unwrap_or_default().into_iter();
            names
                .filter(|name| name.ends_with(".json") || name.ends_with(".yaml"))
                .map(|name| directory.join(name))
        });
        let file = |path: PathBuf| {
            let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
            let key = (path, metadata.modified().ok()?, metadata.len());
            // A runtime also ignores a spec that it cannot read.
            let spec =
                self.files.remove(&key).or_else(|| serde_saphyr::from_str(&text::read(&key.0).ok()?).ok());
            Some((key, spec.unwrap_or_default()))
        };
        self.files = paths.filter_map(file).collect();
    }
}
