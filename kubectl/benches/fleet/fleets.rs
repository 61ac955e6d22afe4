//! Lists the nodes of each simulated fleet, as files in `testdata/fleet`. Each node has eight cards.

use kubectl_linkmap::simulation::Fleet;
use linkmap::host::read_topology;
use linkmap_tests::testdata;

/// A fleet's name, and its kinds of node with their numbers.
#[derive(Clone, Copy)]
pub struct Recipe(pub &'static str, &'static [(&'static str, usize)]);

/// These have Max 1100 cards.
pub const MIXED: Recipe =
    Recipe("Mixed nodes", &[("pairs", 16), ("meshes", 16), ("meshes-dead-links", 4), ("unlinked", 4)]);
/// These are wired as a DGX-1 with V100 cards.
pub const PARTIAL_MESHES: Recipe = Recipe("Partial meshes", &[("cube-mesh", 36), ("cube-mesh-dead-link", 4)]);
/// Each card has 18 lanes to a switch, as on an HGX H100.
pub const SWITCHED: Recipe = Recipe("Switched nodes", &[("switch", 40)]);
pub const SWITCHED_AND_PAIRS: Recipe = Recipe("Switches and pairs", &[("switch", 20), ("pairs-of-12", 20)]);

impl Recipe {
    pub fn fleet(self) -> Fleet {
        let mut fleet = Fleet::default();
        for (name, count) in self.1 {
            fleet
                .add(read_topology(&testdata(&format!("fleet/{name}.json"))).unwrap().topology, *count)
                .unwrap();
        }
        fleet
    }
}
