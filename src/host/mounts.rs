//! Notices that a directory which a container mounts has been removed or renamed on the host.
//!
//! The mount then stays with the old directory, whatever takes its name, and only a new container gets the new one.

use std::{path::Path, time::Duration};

use anyhow::Result;
use itertools::Itertools;

use super::next_poll;

const MOUNTS: &str = "/proc/self/mountinfo";
const POLL: Duration = Duration::from_secs(2);

/// Waits until a mounted directory is lost, and returns where it is mounted.
pub async fn wait_for_loss() -> Result<String> {
    let read = || anyhow::Ok(String::from_utf8_lossy(&std::fs::read(MOUNTS)?).into_owned());
    let first = read()?;
    let directories = parse(&first).filter(|(_, path)| Path::new(path).is_dir()).collect_vec();
    loop {
        next_poll(POLL).await;
        // A read that fails, as for want of a file descriptor, says nothing.
        if let Some(path) = read().ok().and_then(|now| find_lost(&directories, &now)) {
            return Ok(path);
        }
    }
}

/// Lists each mount by its directory in the filesystem that it is of, and by its path in this container.
fn parse(text: &str) -> impl Iterator<Item = (&str, String)> {
    let pairs = text.lines().filter_map(|line| line.split(' ').skip(3).next_tuple());
    pairs.map(|(source, path)| (source, path.replace("\\040", " ")))
}

fn find_lost(directories: &[(&str, String)], now: &str) -> Option<String> {
    let live = parse(now).filter(|(source, _)| !source.ends_with("//deleted")).collect_vec();
    directories.iter().find(|mount| !live.contains(mount)).map(|(_, path)| path.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_lost_when_its_directory_is_removed_or_renamed_or_it_is_detached() {
        let line = |source| format!("901 880 0:25 {source} /my\\040cdi rw,nosuid - tmpfs tmpfs rw\n");
        let first = line("/cdi");
        let directories = parse(&first).collect_vec();
        assert_eq!(find_lost(&directories, &format!("7 1 0:4 / /new rw - proc proc rw\n{first}")), None);
        for now in [line("/cdi//deleted"), line("/cdi.old"), String::new()] {
            assert_eq!(find_lost(&directories, &now).as_deref(), Some("/my cdi"), "{now}");
        }
    }
}
