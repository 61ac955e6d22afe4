//! Makes bodies in the shape of xpumanager's, for a node of any wiring.

use fastrand::Rng;

/// A device and tile.
pub type Tile = (u32, u32);

#[derive(Clone, Debug)]
pub struct Node {
    pub cards: u32,
    pub tiles: u32,
    pub links: Vec<(Tile, Tile, u32)>,
    /// Lists the cards whose status is not 0.
    pub port_status: Vec<(u32, i32)>,
    pub uncorrectable: Vec<u32>,
    /// Counts the rows of other metrics for each tile.
    pub filler: u32,
}

pub fn pci_address(card: u32) -> String {
    format!("{:04x}:{:02x}:00.0", card / 12, 0x19 + card % 12 * 0x10)
}

impl Node {
    pub fn new(cards: u32, tiles: u32, links: &[(Tile, Tile, u32)]) -> Self {
        Self {
            cards,
            tiles,
            links: links.into(),
            port_status: Vec::new(),
            uncorrectable: Vec::new(),
            filler: 1,
        }
    }

    /// Makes four Max 1100 in two pairs, one with 4 lanes and one with 24.
    pub fn bridged_pairs() -> Self {
        Self::new(4, 1, &[((0, 0), (1, 0), 4), ((2, 0), (3, 0), 24)])
    }

    /// Makes a node of Max 1550, with every two tiles of the same number linked.
    pub fn planes(cards: u32, lanes: u32) -> Self {
        let pairs = (0..cards).flat_map(|a| (a + 1..cards).map(move |b| (a, b)));
        let links: Vec<_> =
            pairs.flat_map(|(a, b)| [0, 1].map(|tile| ((a, tile), (b, tile), lanes))).collect();
        Self::new(cards, 2, &links)
    }

    pub fn random(rng: &mut Rng) -> Self {
        let tiles = rng.u32(1..=2);
        let mut node = Self::new(rng.u32(1..=12 / tiles), tiles, &[]);
        for a in node.all_tiles() {
            for b in node.all_tiles().into_iter().filter(|b| b.0 > a.0) {
                node.links.extend(
                    rng.choice([None, None, Some(2), Some(4), Some(8)]).unwrap().map(|lanes| (a, b, lanes)),
                );
            }
        }
        node
    }

    pub fn row(&self, from: Tile, to: Tile, lanes: u32) -> String {
        let numa = |card: u32| 2 * card / self.cards;
        let kind = match lanes {
            1.. => 1,
            _ if from == to => 0,
            _ if from.0 == to.0 => 5,
            _ if numa(from.0) == numa(to.0) => 4,
            _ => 3,
        };
        let place = format!(
            r#"lane_count="{lanes}",local_cpu_affinity="0-31,64-95",local_device_id="{}",local_numa_index="{}",local_on_subdevice="{}",local_subdevice_id="{}",remote_device_id="{}",remote_subdevice_id="{}""#,
            from.0,
            numa(from.0),
            self.tiles > 1,
            from.1,
            to.0,
            to.1
        );
        self.sample("topology_link", from.0, &place, kind)
    }

    /// Comments first, then the samples sorted as text, and no final newline.
    pub fn body(&self) -> String {
        let mut samples = Vec::new();
        for from in self.all_tiles() {
            for to in self.all_tiles() {
                let link = self.links.iter().find(|&&(a, b, _)| (a, b) == (from, to) || (b, a) == (from, to));
                samples.push(self.row(from, to, link.map_or(0, |link| link.2)));
            }
            let engine = |engine| format!(r#"engine_id="{engine}",sub_dev="{}",type="compute""#, from.1);
            samples.extend((0..self.filler).map(|n| self.sample("per_engine_ratio", from.0, &engine(n), 0)));
        }
        for card in 0..self.cards {
            let status = self.port_status.iter().find(|status| status.0 == card).map_or(0, |status| status.1);
            let ports = format!(r#"description="Ports Tile0-1, Tile0-2",device_id="{card}""#);
            samples.push(self.sample("xelink_port_status", card, &ports, status));
            let errors = self.uncorrectable.contains(&card).into();
            samples.push(self.sample("cache_errors_total", card, r#"type="uncorrectable""#, errors));
            samples.push(self.sample("cache_errors_total", card, r#"type="correctable""#, 17));
            samples.push(self.sample("cache_errors_created", card, r#"type="uncorrectable""#, 1_700_000_000));
        }
        samples.sort();
        let types = ["per_engine_ratio", "topology_link", "xelink_port_status"]
            .map(|name| format!("# TYPE xpum_{name} gauge\n"));
        types.concat() + &samples.join("\n")
    }

    fn sample(&self, name: &str, card: u32, labels: &str, value: i32) -> String {
        let model = if self.tiles > 1 { 1550 } else { 1100 };
        format!(
            r#"xpum_{name}{{dev_file="card{card}",dev_name="Intel(R) Data Center GPU Max {model}",{labels},pci_bdf="{}",src="direct",vendor="Intel(R) Corporation"}} {value}.0"#,
            pci_address(card)
        )
    }

    fn all_tiles(&self) -> Vec<Tile> {
        (0..self.cards).flat_map(|card| (0..self.tiles).map(move |tile| (card, tile))).collect()
    }
}
