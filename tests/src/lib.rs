//! The rigs that the tests and benchmarks of every program share.

pub mod amd;
pub mod api_server;
pub mod cluster;
pub mod dra;
pub mod http;
pub mod intel;
pub mod nfd;
pub mod pci;
pub mod process;
pub mod ranking;
pub mod scheduler_rate;
pub mod usb;
pub mod vendor;
pub mod xpum;

use std::{
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

/// This is generous, since tests share two cores. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn testdata(name: &str) -> PathBuf {
    repository().join("testdata").join(name)
}

/// Returns the paths of `name` in our own test data, and in the larger set that LINKMAP_SAMPLES names, if
/// any.
pub fn sample_sets(name: &str) -> Vec<PathBuf> {
    let extra = std::env::var_os("LINKMAP_SAMPLES").map(|samples| Path::new(&samples).join(name));
    [testdata(name)].into_iter().chain(extra).collect()
}

/// Writes a file in one step, making its directories.
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    let directory = path.as_ref().parent().unwrap();
    fs::create_dir_all(directory).unwrap();
    let staged = directory.join(".staged");
    fs::write(&staged, contents).unwrap();
    fs::rename(staged, path).unwrap();
}

/// Returns a file's text, or nothing if it is missing.
pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

pub fn read_json(path: impl AsRef<Path>) -> serde_json::Value {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

/// Looks again and again until what it sees is accepted.
#[track_caller]
pub fn wait_for<T: Debug>(mut look: impl FnMut() -> T, accept: impl Fn(&T) -> bool) -> T {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        let seen = look();
        if accept(&seen) {
            return seen;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting; last saw {seen:#?}");
        // A look that runs a program must leave the cores to what it is waiting for.
        let rest = (3 * asked.elapsed()).clamp(Duration::from_millis(20), Duration::from_millis(500));
        sleep(rest.max(start.elapsed() / 20));
    }
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    wait_for(&mut holds, |&holds| holds);
}

#[track_caller]
pub fn wait_for_text(path: impl AsRef<Path>, text: &str) -> String {
    wait_for(|| read(&path), |seen| seen.contains(text))
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in:\n{}", text.as_ref());
}

/// Returns a text without the times in its reasons, each of which must be valid and of the last hour.
#[track_caller]
pub fn undated(text: impl AsRef<str>) -> String {
    let mut parts = text.as_ref().split(" (since ");
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |undated, part| {
        let (time, rest) = part.split_once(')').unwrap();
        assert!(humantime::parse_rfc3339(time).unwrap().elapsed().unwrap().as_secs() < 3600, "{time}");
        undated + rest
    })
}
