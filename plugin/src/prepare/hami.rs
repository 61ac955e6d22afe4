//! Sets a container up to be limited by HAMi-core.

use anyhow::Result;
use linkmap::{
    host::{Host, atomic_file, list_directory},
    model::{Access, ContainerEdits},
};
use semver::Version;

use super::share::MemoryShare;

const DIRECTORY: &str = "/usr/local/vgpu";
const LIBRARY: &str = "/usr/local/vgpu/libvgpu.so";
/// This lies apart from HAMi's own `containers`, which its monitor sweeps by other rules.
pub const CONTAINERS: &str = "/usr/local/vgpu/linkmap";
const PRELOAD: &str = "/usr/local/vgpu/ld.so.preload";
const LOCKS: &str = "/tmp/vgpulock";

/// Returns the host path of HAMi-core. From 2.5, HAMi installs it only as `libvgpu.so.<version>`, and
/// leaves earlier versions behind. So without the plain name, this is the newest of those.
pub fn installed_library(host: &Host) -> Result<String> {
    let paths =
        list_directory(host.resolve(DIRECTORY))?.into_iter().map(|name| format!("{DIRECTORY}/{name}"));
    let files = paths.filter(|path| host.resolve(path).is_file());
    let ranked = files.filter_map(|path| match path.strip_prefix(LIBRARY)? {
        "" => Some((true, None, path)),
        // A suffix that is no version, such as a branch's name, ranks below every version.
        suffix => Some((false, Version::parse(suffix.strip_prefix('.')?.trim_start_matches('v')).ok(), path)),
    });
    Ok(ranked.max().map_or(LIBRARY.into(), |(.., path)| path))
}

pub(super) fn apply(share: &MemoryShare, cores: u32, edits: &mut ContainerEdits) -> Result<()> {
    let name = format!("{:032x}", share.container.id);
    let directory = format!("{CONTAINERS}/{name}");
    let preload = format!("{LIBRARY}\n");
    atomic_file::update(&share.host.path(PRELOAD), &share.host.resolve(DIRECTORY), preload.as_bytes())?;
    for path in [LOCKS, &directory] {
        share.make_open_directory(path)?;
    }
    for (card, mib) in share.mib.iter().enumerate() {
        edits.set_env(&format!("CUDA_DEVICE_MEMORY_LIMIT_{card}"), format!("{mib}m"));
    }
    edits.set_env("CUDA_DEVICE_SM_LIMIT", cores);
    edits.set_env("CUDA_DEVICE_MEMORY_SHARED_CACHE", format!("{DIRECTORY}/{name}.cache"));
    edits.add_mount(&directory, DIRECTORY, Access::ReadWrite);
    edits.add_mount(&installed_library(&share.host)?, LIBRARY, Access::ReadOnly);
    edits.add_mount(LOCKS, LOCKS, Access::ReadWrite);
    edits.add_mount(PRELOAD, "/etc/ld.so.preload", Access::ReadOnly);
    Ok(())
}
