//! Checks the store through real files. Each `StateDir` stands for a program.

use std::{collections::BTreeMap, fs};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Count(u32);

impl Record for Count {
    const LIFETIME: Lifetime = Lifetime::Boot;
    const IF_UNREADABLE: &str = "unread";
    const IF_UNWRITTEN: &str = "unwritten";
}

fn open(directory: &TempDir, place: Place) -> Store<Count> {
    StateDir::new(directory.path(), Access::ReadWrite).open(place)
}

fn set(store: &Store<Count>, name: &str, count: u32) -> Result<()> {
    let mut locked = store.lock();
    locked.set(name, Count(count));
    locked.save()
}

#[test]
fn no_update_is_lost_between_programs() {
    let directory = TempDir::new().unwrap();
    let count = || open(&directory, Place::Order { source: "a" });
    let add = |count: &mut Option<Count>| count.get_or_insert(Count(0)).0 += 1;
    std::thread::scope(|scope| {
        for store in [count(), count(), count(), count()] {
            scope.spawn(move || (0..25).for_each(|_| store.update(add)));
        }
    });
    assert_eq!(count().update(|count| count.clone()), Some(Count(100)));
}

#[test]
fn programs_agree_whatever_is_set_removed_cut_or_deleted() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let directory = TempDir::new().unwrap();
        let mut stores = [(); 3].map(|()| open(&directory, Place::Claims));
        let mut expected = BTreeMap::new();
        for step in 0..60 {
            let name = rng.choice(["a", "b", "c"]).unwrap();
            let store = &mut stores[rng.usize(..3)];
            match rng.u8(..7) {
                0 | 1 => {
                    set(store, name, step).unwrap();
                    expected.insert(name.to_owned(), Count(step));
                }
                2 => {
                    let mut locked = store.lock();
                    locked.remove(name);
                    locked.save().unwrap();
                    expected.remove(name);
                }
                3 if expected.contains_key(name) => fs::write(store.path(name), "{\"ver").unwrap(),
                4 => drop(fs::remove_file(store.path(name))),
                5 => drop(fs::remove_dir_all(StateDir::path_in(directory.path()))),
                _ => *store = open(&directory, Place::Claims),
            }
            stores.iter().for_each(Store::refresh);
            for store in stores.iter().chain([&open(&directory, Place::Claims)]) {
                assert_eq!(store.contents().records, expected, "seed {seed}, step {step}");
            }
        }
    }
}

#[test]
fn a_record_of_another_boot_is_outdated_and_one_of_another_version_is_left_alone() {
    let directory = TempDir::new().unwrap();
    let store = open(&directory, Place::Claims);
    set(&store, "newer", 1).unwrap();
    let newer = fs::read_to_string(store.path("newer")).unwrap().replace("\"version\":1", "\"version\":2");
    fs::write(store.path("newer"), &newer).unwrap();
    fs::write(store.path("old"), r#"{"version": 1, "boot_id": "earlier", "state": 1}"#).unwrap();
    store.refresh();
    assert_eq!(fs::read_to_string(store.path("newer")).unwrap(), newer);

    let contents = open(&directory, Place::Claims).contents();
    assert!(contents.records.is_empty() && contents.outdated.contains("old") && !contents.is_complete());
    assert!(contents.warnings()[0].ends_with("it has version 2, and this program reads 1; unread"));
}

#[test]
fn a_change_that_cannot_be_saved_stays_in_force_and_is_saved_later() {
    let directory = TempDir::new().unwrap();
    let obstacle = StateDir::path_in(directory.path());
    fs::write(&obstacle, "").unwrap();
    let store = open(&directory, Place::Claims);
    set(&store, "a", 1).unwrap_err();
    assert_eq!(store.contents().records["a"], Count(1));
    assert!(store.contents().warnings().iter().any(|warning| warning.ends_with("; unwritten")));

    fs::remove_file(obstacle).unwrap();
    store.refresh();
    assert_eq!(store.contents().warnings(), [""; 0]);
    assert_eq!(open(&directory, Place::Claims).contents().records["a"], Count(1));
}

#[test]
fn a_program_that_only_reads_makes_no_file() {
    let directory = TempDir::new().unwrap();
    let store = StateDir::new(directory.path(), Access::ReadOnly).open(Place::Claims);
    set(&store, "a", 1).unwrap();
    store.refresh();
    assert_eq!(store.contents().records["a"], Count(1));
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}
