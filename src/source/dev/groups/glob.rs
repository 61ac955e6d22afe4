//! Finds the host's paths that match a glob, in Go's syntax. No device is opened.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use glob::Pattern;
use itertools::Itertools;

use super::MAX_PATHS;
use crate::{model::DeviceNode, source::prelude::*};

const MAX_BYTES: usize = 4096;
/// Matching takes time that grows steeply with the number of stars in one name.
const MAX_STARS: usize = 8;

/// A glob, one name for each level of directories.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(Vec<Name>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Name {
    Literal(String),
    Pattern(Pattern),
}

impl Glob {
    pub const NONE: Self = Self(Vec::new());

    pub fn new(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_BYTES, "`path` is over the limit of {MAX_BYTES} bytes");
        let names = text.split('/').filter(|name| !["", "."].contains(name)).collect_vec();
        ensure!(
            text.starts_with('/')
                && !names.is_empty()
                && !names.contains(&"..")
                && !text.contains(char::is_control),
            "`path` must be an absolute path without `..`, and not {text:?}"
        );
        let name = |name: &str| match name.contains(['*', '?', '[', '\\']) {
            true => pattern(name).map(Name::Pattern).with_context(|| format!("invalid glob {text:?}")),
            false => Ok(Name::Literal(name.into())),
        };
        names.into_iter().map(name).try_collect().map(Self)
    }

    /// Returns its only possible match if that is out of this program's sight. The chart shows it just /dev and /sys.
    pub fn unseen_path(&self, host: &Host) -> Option<String> {
        let literal =
            |name: &Name| if let Name::Literal(name) = name { Some(format!("/{name}")) } else { None };
        let names: Vec<_> = self.0.iter().map(literal).collect::<Option<_>>()?;
        let is_shown = host.root == Path::new("/") || ["/dev", "/sys"].contains(&names.first()?.as_str());
        let directory = names[..(names.len() - 1).max(1)].concat();
        (!is_shown && !host.has(&directory)).then(|| names.concat())
    }
}

/// Compiles one name. Go negates a class by `^`, escapes by a backslash, and gives `**` no meaning of its own.
fn pattern(name: &str) -> Result<Pattern> {
    let mut text = String::new();
    let mut characters = name.chars();
    let mut is_in_class = false;
    while let Some(character) = characters.next() {
        match character {
            '\\' => {
                let next = characters.next().context("it ends in a backslash")?.to_string();
                text += &if is_in_class { next } else { Pattern::escape(&next) };
            }
            '^' if is_in_class && text.ends_with('[') => text.push('!'),
            '!' if is_in_class && text.ends_with('[') => bail!("to negate a set, write [^...]"),
            '*' if text.ends_with('*') => {}
            _ => text.push(character),
        }
        is_in_class = character == '[' || is_in_class && character != ']';
    }
    ensure!(text.matches('*').count() <= MAX_STARS, "a name is over the limit of {MAX_STARS} stars");
    Pattern::new(&text).map_err(|error| anyhow::anyhow!(error.msg))
}

/// Returns what the glob matches, sorted by path. A link is not resolved in its path.
pub fn find(host: &Host, glob: &Glob, watch: &mut PathWatch, scan: &mut Scan) -> Vec<DeviceNode> {
    let mut paths = vec![String::new()];
    for name in &glob.0 {
        let mut next = Vec::new();
        for directory in paths {
            let here = host.resolve(&directory);
            watch.add_once(&here);
            let names = match name {
                Name::Literal(name) => vec![name.clone()],
                Name::Pattern(_) if !here.is_dir() => continue,
                Name::Pattern(pattern) => {
                    let warn = |error| scan.warnings.push(format!("{error}"));
                    let mut names = list_directory(&here).map_err(warn).unwrap_or_default();
                    watch.entries += names.len();
                    names.retain(|name| pattern.matches(name));
                    names
                }
            };
            next.extend(names.iter().map(|name| format!("{directory}/{name}")));
            if next.len() > MAX_PATHS {
                scan.faults.push(format!(
                    "a glob is over the limit of {MAX_PATHS} matches, so the last are left out"
                ));
                next.truncate(MAX_PATHS);
                break;
            }
        }
        paths = next;
    }
    let mut nodes = paths.iter().sorted().filter_map(|path| host.device_node(path)).collect_vec();
    let is_odd = |c: char| c == ',' || c.is_control();
    for DeviceNode { path, .. } in nodes.extract_if(.., |node| node.path.contains(is_odd)) {
        scan.warnings.push(format!("{path:?} is skipped: an id cannot hold a comma or a control character"));
    }
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_matched_as_go_does() {
        for (glob, matching, others) in [
            ("tty**", "tty ttyS0", "xtty"),
            ("tty[^A-S]?", "ttyU0", "ttyS0 ttyU"),
            ("a^[0-1]", "a^1", "a!1"),
            (r"a\\x20\*", r"a\x20*", r"a\x20b"),
            ("*", ".hidden", ""),
        ] {
            let pattern = pattern(glob).unwrap();
            assert!(matching.split(' ').all(|name| pattern.matches(name)), "{glob}");
            assert!(!others.split_whitespace().any(|name| pattern.matches(name)), "{glob}");
        }
        assert!(
            ["/dev/tty[", "/dev/[!a]", "/dev/a\\", "dev/a", "/dev/../etc", "/"]
                .iter()
                .all(|text| Glob::new(text).is_err())
        );
    }
}
