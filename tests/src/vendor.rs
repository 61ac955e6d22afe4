//! Builds and steers the fake vendor libraries in fakes/.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use tempfile::TempDir;

use crate::{process::succeeds, repository, testdata, wait_until, write};

pub const BRIDGED_PAIRS: &str = "ok 1 1 1 1\nok 0 0 0 0\nok 3 3 - -\nok 2 2 - -";
/// These are the ports of an MLU290 server, as Cambricon's own test data has them.
pub const MLU290: &str = "ok 1 2 3 4 2 x\nok 0 2 3 5 3 x\nok 0 1 3 6 0 -\nok 0 1 2 7 1 -\n\
                          ok - 6 0 5 6 7\nok - 7 1 4 6 7\nok - 4 2 4 5 7\nok - 5 3 4 5 6";

/// Puts an empty table of MIG capabilities under `root`. Without one there, a program reads the machine's.
pub fn hide_mig_table(root: &Path) {
    write(root.join("proc/driver/nvidia-caps/mig-minors"), "");
}

pub struct Driver {
    directory: TempDir,
}

impl Driver {
    pub fn new(cards: &str) -> Self {
        let driver = Self { directory: TempDir::new().unwrap() };
        driver.set(cards);
        driver
    }

    /// Installs a fake at once. `library` is nvml or cndev, and `variant` is empty, old or sparse.
    pub fn with(library: &str, variant: &str, cards: &str) -> Self {
        let driver = Self::new(cards);
        driver.install(library, variant);
        driver
    }

    pub fn install(&self, library: &str, variant: &str) {
        static BUILT: Mutex<BTreeMap<[String; 2], Vec<u8>>> = Mutex::new(BTreeMap::new());
        let mut built = BUILT.lock().unwrap();
        let bytes =
            built.entry([library.into(), variant.into()]).or_insert_with(|| self.build(library, variant));
        write(self.path(if library == "nvml" { "libnvidia-ml.so.1" } else { "libcndev.so" }), bytes);
    }

    fn build(&self, library: &str, variant: &str) -> Vec<u8> {
        let mut rustc = Command::new("rustc");
        rustc
            .args(["--edition=2024", "--crate-type=cdylib", "-Cstrip=symbols", "-Copt-level=1", "-o"])
            .arg(self.path("built"))
            .arg(repository().join(format!("tests/fakes/{library}.rs")));
        succeeds(rustc.args((!variant.is_empty()).then(|| format!("--cfg={variant}"))));
        std::fs::read(self.path("built")).unwrap()
    }

    /// Lets a program find the library by its usual name, and never the machine's own.
    pub fn env(&self) -> [(&'static str, PathBuf); 2] {
        let libraries = std::env::join_paths([self.path(""), testdata("no-drivers")]).unwrap();
        [("LD_LIBRARY_PATH", libraries.into()), ("LINKMAP_FAKE_CARDS", self.path("cards"))]
    }

    pub fn set(&self, cards: &str) {
        write(self.path("cards"), cards);
    }

    /// Returns once the program has taken the event. After the XID may come a space and the id of a GPU instance.
    pub fn xid(&self, card: usize, xid: impl ToString) {
        let event = self.path(format!("cards.xid{card}"));
        write(&event, xid.to_string());
        wait_until(|| !event.exists());
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }
}
