//! Stands in for Node Feature Discovery, which no package registry has. It follows NFD's rules for reading
//! feature files, but polls where NFD 0.19 also watches.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};

use crate::{
    cluster::{FACTS, FEATURES, NODE, real_node},
    read, wait_for,
};

const MAX_FILE: u64 = 65_536;

pub struct StandInNfd {
    removed: Arc<Mutex<Vec<String>>>,
}

impl StandInNfd {
    pub fn start() -> Self {
        let removed = Arc::<Mutex<Vec<String>>>::default();
        let record = removed.clone();
        thread::spawn(move || {
            let mut published = BTreeMap::new();
            loop {
                let now = labels();
                if now != published {
                    let gone: Vec<_> =
                        published.keys().filter(|key| !now.contains_key(*key)).cloned().collect();
                    let mut patch = json!(now);
                    gone.iter().for_each(|key| patch[key] = Value::Null);
                    record.lock().unwrap().extend(gone);
                    let patch = json!({"metadata": {"labels": patch}}).to_string();
                    crate::process::succeeds(
                        std::process::Command::new("kubectl").args(["patch", "node", NODE, "-p", &patch]),
                    );
                    published = now;
                }
                thread::sleep(Duration::from_millis(50));
            }
        });
        Self { removed }
    }

    /// Lists every label that has ever been taken off the node.
    pub fn removed(&self) -> Vec<String> {
        self.removed.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_fact(&self, fact: &str, value: Option<&str>) {
        wait_for(
            || real_node()["metadata"]["labels"].clone(),
            |labels| labels[format!("{FACTS}/{fact}")].as_str() == value,
        );
    }
}

fn labels() -> BTreeMap<String, String> {
    let is_read = |entry: &std::fs::DirEntry| {
        let is_small_file =
            entry.path().metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_FILE);
        is_small_file && !entry.file_name().to_string_lossy().starts_with('.')
    };
    let mut files: Vec<_> =
        std::fs::read_dir(FEATURES).unwrap().flatten().filter(is_read).map(|entry| entry.path()).collect();
    files.sort();
    let mut labels = BTreeMap::new();
    for text in files.iter().map(read) {
        let mut expiry = None;
        for line in text.lines().map(str::trim) {
            if let Some(time) = line.strip_prefix("# +expiry-time=") {
                expiry = humantime::parse_rfc3339(time).ok().or(expiry);
            } else if !line.is_empty()
                && !line.starts_with('#')
                && expiry.is_none_or(|time| time > SystemTime::now())
            {
                let (key, value) = line.split_once('=').unwrap_or((line, "true"));
                labels.insert(key.to_owned(), value.to_owned());
            }
        }
    }
    labels
}
