//! Checks the signals that degrade a card: each starts, steers a pick, outlives a restart and ends.

mod xe_link;

use itertools::Itertools;
use linkmap_tests::{undated, wait_for};

use crate::Rig;

impl Rig {
    /// Waits until the running plugin has exactly these faults, each given as `ID HEALTH: REASON` without its time.
    /// It returns them with their times.
    #[track_caller]
    fn expect_faults(&self, expected: &[&str]) -> Vec<String> {
        let faults = || {
            let status: serde_json::Value = serde_json::from_str(&self.run("status --json")).unwrap();
            let cards = status["cards"].as_array().unwrap();
            let is_running =
                !status["warnings"].to_string().contains("no running plugin") && !cards.is_empty();
            let faulty = cards.iter().filter(|card| card["health"] != "healthy");
            let texts = faulty.map(|card| ["id", "health", "reason"].map(|key| card[key].as_str().unwrap()));
            is_running
                .then(|| texts.map(|[id, health, reason]| format!("{id} {health}: {reason}")).collect_vec())
        };
        let is_expected = |faults: &Vec<String>| faults.iter().map(undated).eq(expected.iter().copied());
        wait_for(faults, |faults| faults.as_ref().is_some_and(is_expected)).unwrap()
    }

    /// Waits until the kubelet is told to prefer these ids.
    #[track_caller]
    fn expect_pick(&self, resource: &str, available: &str, ids: &str) {
        let size = ids.split(' ').count() as i32;
        wait_for(|| self.kubelet.prefer(resource, available, "", size), |picked| picked == ids);
    }
}
