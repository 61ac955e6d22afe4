//! Writes a capture as a gzipped tar archive, with a list of its contents.

use std::{
    io::{self, Write},
    path::{Component, Path},
    time::SystemTime,
};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use itertools::Itertools;
use tar::{Builder, EntryType, Header};

use super::*;
use crate::report::{printable, printable_lines};

const CONTENTS: &str = "CONTENTS.txt";
const PARTS: [(&str, &str); 10] = [
    (VERSIONS, "the versions of linkmap, the kernel and the drivers"),
    (CLUSTER, "the Node's versions, resources and labels of cards, and the state of linkmap's pods"),
    (CONFIG, "the plugin's config, and the topology files that it names"),
    (PLUGIN, "the results of status, check and verify"),
    (SIDECAR, "the sidecar's reading of each source, its settings, and xpumanager's metrics"),
    (TOOLS, "what the vendors' tools printed, without their lists of processes"),
    (ROOT, "the sysfs files that linkmap read, and empty files for the others that it found"),
    (FEATURES, "linkmap's label files and stored state"),
    (KUBELET, "the kubelet's checkpoint, without the containers' variables and annotations"),
    (OTHER_PLUGINS, "a capture like this one from each further plugin on the node"),
];
const PRIVACY: &str = "It has no credentials, and nothing from a pod's spec but names and device requests. It does name \
    the node, pods and namespaces, and has the cards' serial numbers and UUIDs.";

impl Capture {
    /// Writes the archive into a file, and returns a summary. The archive has one directory, named like the file.
    pub fn save(mut self, file: &Path) -> Result<String> {
        let is_safe = |(path, entry): (&PathBuf, &Entry)| {
            let is_below_other =
                |parent| self.entries.get(parent).is_some_and(|above| *above != Entry::Directory);
            stays_inside(path, entry)
                && !path.ancestors().skip(1).filter(|parent| *parent != "").any(is_below_other)
        };
        for path in
            self.entries.iter().filter(|&entry| !is_safe(entry)).map(|(path, _)| path.clone()).collect_vec()
        {
            self.entries.remove(&path);
            self.missing.push(format!("{}: it is no plain path within the archive", path.display()));
        }
        let summary = self.summary();
        let files = self.entries.iter().filter(|(_, entry)| **entry != Entry::Directory);
        let list = files.map(|(path, _)| path.display()).join("\n");
        self.add(
            CONTENTS,
            format!("This is a capture of one node by linkmap.\n\n{summary}\nIts files:\n\n{list}\n"),
        );

        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let name = name.trim_end_matches(".gz").trim_end_matches(".tar").trim_end_matches(".tgz");
        let directory =
            Some(name.trim_matches('.')).filter(|name| !name.is_empty()).unwrap_or("linkmap-capture");
        let write = || self.write(std::fs::File::create(file)?, directory.as_ref());
        write().with_context(|| format!("cannot write {}", file.display()))?;
        Ok(format!("Wrote {}, whose {CONTENTS} lists each file.\n\n{summary}", file.display()))
    }

    fn summary(&self) -> String {
        let parts = PARTS.iter().filter(|(name, _)| self.has(name));
        let parts = parts.map(|(name, what)| format!("  {name:<16}{what}\n")).join("");
        let missing =
            self.missing.iter().unique().map(|cause| format!("Not captured: {}\n", printable(cause)));
        printable_lines(&format!("{parts}\n{}{PRIVACY}", missing.collect::<String>()))
    }

    fn write(&self, output: impl Write, directory: &Path) -> io::Result<()> {
        let mut archive = Builder::new(GzEncoder::new(output, Compression::default()));
        for (path, entry) in &self.entries {
            let (kind, mode, text) = match entry {
                Entry::Directory => (EntryType::Directory, 0o755, ""),
                Entry::Unread => (EntryType::Regular, 0o644, ""),
                Entry::Link(_) => (EntryType::Symlink, 0o777, ""),
                Entry::Text(text) => (EntryType::Regular, 0o644, text.as_str()),
            };
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(text.len() as u64);
            header.set_mtime(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
            header.set_uid(0);
            header.set_gid(0);
            match entry {
                Entry::Link(target) => archive.append_link(&mut header, directory.join(path), target)?,
                _ => archive.append_data(&mut header, directory.join(path), text.as_bytes())?,
            }
        }
        archive.into_inner()?.finish()?.flush()
    }
}

/// Says whether an entry has a printable path within the archive, and leads nowhere else. It may come from a pod.
fn stays_inside(path: &Path, entry: &Entry) -> bool {
    let is_name = |part: Component| matches!(part, Component::Normal(name) if name.to_str().is_some_and(|name| printable(name) == name));
    let leads_inside = |target: &Path| {
        let up = target.components().take_while(|part| *part == Component::ParentDir).count();
        *target != *"" && up < path.components().count() && target.components().skip(up).all(is_name)
    };
    *path != *""
        && path.components().all(is_name)
        && !matches!(entry, Entry::Link(target) if !leads_inside(target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_a_pod_sends_unpacks_outside_the_archives_directory() {
        let entries = serde_json::json!({
            "a/kept": {"link": "../b"}, "b": {"text": "b"}, "a/kept/below": {"text": ""}, "../up": "unread",
            "/absolute": "unread", "a/far": {"link": "../.."}, "a/root": {"link": "/etc"}, "a/\x1b[2J": "unread",
            "a/turn": {"link": "kept/../.."}, "": "unread",
        });
        let capture: Capture =
            serde_json::from_value(serde_json::json!({"entries": entries, "missing": []})).unwrap();
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("x.tar.gz");
        let summary = capture.save(&file).unwrap();
        assert!(summary.contains("Not captured: ../up") && !summary.contains('\x1b'), "{summary}");
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(std::fs::File::open(file).unwrap()));
        let paths =
            archive.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string());
        assert_eq!(paths.collect_vec(), ["x/CONTENTS.txt", "x/a/kept", "x/b"]);
    }
}
