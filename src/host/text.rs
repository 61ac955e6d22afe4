//! Reads the small files that people write.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};

use super::trace::{self, Look};

pub const MAX_BYTES: usize = 16 << 20;

/// Returns the file's text, without a byte order mark.
pub fn read(path: &Path) -> Result<String> {
    // Most files fit, and then take one read.
    let mut bytes = Vec::with_capacity(4096);
    File::open(trace::note(Look::Read, path))
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= MAX_BYTES, "{} is over the limit of 16 MiB", path.display());
    let text = str::from_utf8(&bytes).with_context(|| format!("{}: save it as UTF-8", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
