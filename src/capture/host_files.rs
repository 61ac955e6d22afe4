//! Copies the part of the host's file tree that the sources have looked at.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use super::{Capture, Entry, ROOT};
use crate::host::{
    Host,
    trace::{self, Look},
};

impl Capture {
    /// Adds what this process has looked at since [`trace::start`]. Outside sysfs, it copies only names and links.
    pub fn add_host_files(&mut self, host: &Host) {
        self.entries.insert(ROOT.into(), Entry::Directory);
        for (look, path) in trace::take() {
            let path = if look == Look::Found { host.root.join(path) } else { path };
            let Ok(host_path) = path.strip_prefix(&host.root) else { continue };
            if look != Look::Found && !host_path.starts_with("sys") {
                continue;
            }
            let Ok(found) = host.visit_links(host_path, |link, target| self.add_link(host, link, target))
            else {
                continue;
            };
            self.add_name(host, &found);
            match look {
                Look::Found => {}
                Look::Listed => {
                    let entries = fs::read_dir(&found).into_iter().flatten().flatten();
                    entries.for_each(|entry| self.add_name(host, &entry.path()));
                }
                Look::Read => match fs::read(&found) {
                    Ok(bytes) => self.add(in_capture(host, &found), String::from_utf8_lossy(&bytes)),
                    // An empty file would read as an answer.
                    Err(_) => drop(self.entries.remove(&in_capture(host, &found))),
                },
            }
        }
    }

    fn add_name(&mut self, host: &Host, path: &Path) {
        if let Ok(target) = path.read_link() {
            self.add_link(host, path, &target);
        } else if let Ok(file) = path.metadata() {
            let entry = if file.is_dir() { Entry::Directory } else { Entry::Unread };
            self.entries.entry(in_capture(host, path)).or_insert(entry);
        }
    }

    /// Adds a link, and makes an absolute one lead to the same place within the capture.
    fn add_link(&mut self, host: &Host, link: &Path, target: &Path) {
        let link = in_capture(host, link);
        let up = link.components().skip(2).map(|_| Component::ParentDir);
        let target =
            target.strip_prefix("/").map_or(target.into(), |below| up.chain(below.components()).collect());
        self.entries.entry(link).or_insert(Entry::Link(target));
    }
}

fn in_capture(host: &Host, path: &Path) -> PathBuf {
    // A root can borrow one of the machine's own directories.
    Path::new(ROOT).join(path.strip_prefix(&host.root).or(path.strip_prefix("/")).unwrap_or(path))
}
