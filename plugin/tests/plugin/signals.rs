//! Checks the signals that degrade a card: each starts, steers a pick, outlives a restart and ends.

mod nvlink;
mod pcie;
mod rdma;
mod xe_link;

use itertools::Itertools;
use linkmap::{
    history::{Counter, Histories},
    model::Access,
    state::StateDir,
};
use linkmap_tests::{process::Process, undated, vendor::Driver, wait_for, wait_until};

use crate::Rig;

const GPU: &str = "nvidia.com/gpu";

impl Rig {
    /// Starts a plugin for NVIDIA's cards, and returns once that has scanned them.
    #[track_caller]
    fn start_nvidia(&self, driver: &Driver, keys: &str) -> Process {
        let before = self.kubelet.lists(GPU).len();
        let plugin = Process::start(self.command(&format!("source: nvidia, {keys}")).envs(driver.env()));
        wait_until(|| self.kubelet.lists(GPU).len() > before);
        plugin
    }

    /// Makes the rises of all counters in NVIDIA's history this much older.
    fn pass_minutes(&self, minutes: u64) {
        let age = |counter: &mut Counter| {
            counter.rises.iter_mut().for_each(|until| *until = until.saturating_sub(minutes * 60_000))
        };
        let state = StateDir::new(&self.path("features"), Access::ReadWrite);
        Histories::in_files(&state, "plugin").of("nvidia").update(|known| {
            let kinds = known.cards.values_mut().flat_map(|card| card.port_errors.iter_mut().flatten());
            kinds.flat_map(|(_, ports)| ports.values_mut()).for_each(age);
            let ports = known.rdma.values_mut().flat_map(|device| &mut device.ports);
            ports.flat_map(|port| port.link_downed.iter_mut().chain([&mut port.seen_down])).for_each(age);
        });
    }

    /// Has a plugin scan NVIDIA's cards once, and checks the faults that it then has.
    #[track_caller]
    fn expect_after_restart(&self, driver: &Driver, keys: &str, expected: &[&str]) -> Vec<String> {
        let _plugin = self.start_nvidia(driver, keys);
        self.expect_faults(expected)
    }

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
