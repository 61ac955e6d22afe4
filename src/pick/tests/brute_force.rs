//! Compares the picker with the objective as docs/scheduling.md words it.

use super::*;

/// A set of devices, with a bit for each.
type Set = usize;

fn members(set: Set) -> impl Iterator<Item = usize> + Clone {
    (0..usize::BITS - set.leading_zeros()).map(|at| at as usize).filter(move |at| set >> at & 1 == 1)
}

/// Lists each way to split a set in two.
fn splits(set: Set) -> impl Iterator<Item = (Set, Set)> {
    let smaller = move |part: &Set| part.checked_sub(1).map(|part| part & set);
    let parts = std::iter::successors(smaller(&set), smaller).map(move |part| (part, set - part));
    parts.take_while(|(part, rest)| part > rest)
}

struct Node<'a> {
    devices: &'a [DeviceInfo],
    /// The lanes within every set.
    lanes: Vec<u32>,
}

impl<'a> Node<'a> {
    fn new(topology: &'a Topology) -> Self {
        let mut lanes = vec![0; 1 << topology.devices.len()];
        for link in &topology.links {
            let ends: Set = [&link.a, &link.b].iter().map(|id| 1 << topology.position(id).unwrap()).sum();
            (0..lanes.len()).filter(|set| set & ends == ends).for_each(|set| lanes[set] += link.lanes);
        }
        Self { devices: &topology.devices, lanes }
    }

    fn links(&self, device: usize, set: Set) -> impl Iterator<Item = u32> {
        members(set).map(move |other| self.lanes[1 << device | 1 << other]).filter(|&lanes| lanes > 0)
    }

    fn width(&self, set: Set) -> u32 {
        let cuts = splits(set).map(|(part, rest)| self.lanes[set] - self.lanes[part] - self.lanes[rest]);
        let to_switch =
            members(set).filter(|&at| self.devices[at].switched).filter_map(|at| self.links(at, set).max());
        cuts.chain(to_switch).min().unwrap_or(0)
    }

    fn closeness(&self, a: usize, b: usize) -> u32 {
        let [a, b] = [&self.devices[a], &self.devices[b]];
        let common = (0..=a.pcie.len()).rfind(|&length| b.pcie.starts_with(&a.pcie[..length])).unwrap();
        common as u32 + u32::from(a.numa.is_some() && a.numa == b.numa)
    }

    /// Returns the largest closeness at which the set is connected, where a link joins at any.
    fn weakest_hop(&self, set: Set) -> Option<u32> {
        (0..10).rev().find(|&least| {
            let mut reached = set & set.wrapping_neg();
            let is_joined =
                |a: usize, b: usize| self.lanes[1 << a | 1 << b] > 0 || self.closeness(a, b) >= least;
            while let Some(next) = members(set - reached).find(|&b| members(reached).any(|a| is_joined(a, b)))
            {
                reached |= 1 << next;
            }
            reached == set
        })
    }

    fn degraded_cards(&self, set: Set) -> usize {
        let devices = members(set).map(|at| &self.devices[at]);
        let card = |device: &DeviceInfo| device.tile_of.clone().unwrap_or(device.id.clone());
        let is_one_card = devices.clone().map(card).all_equal();
        devices
            .filter(|device| device.degraded && !(device.link_fault_only && is_one_card))
            .map(card)
            .unique()
            .count()
    }

    fn pick(&self, request: Request) -> Vec<usize> {
        let set_of = |devices: &[usize]| devices.iter().map(|at| 1 << at).sum::<Set>();
        let (free, fixed) = (set_of(request.free), set_of(request.must_include));
        let is_candidate =
            |set: &Set| set.count_ones() as usize == request.size && set & fixed == fixed && set & !free == 0;
        let goes_by_lanes = request.size.is_multiple_of(2) && self.devices[0].tile_of.is_some();

        let widest = (0..=free).filter(is_candidate).max_set_by_key(|&set| {
            let width = self.width(set);
            (request.require_links && width > 0, goes_by_lanes.then_some(self.lanes[set]), width)
        });
        let is_connected = self.width(widest[0]) > 0;
        let best_for_the_job = widest.into_iter().max_set_by_key(|&set| {
            let has_no_loose_end = is_connected && members(set).all(|at| self.links(at, set).count() >= 2);
            (Reverse(self.degraded_cards(set)), has_no_loose_end, self.weakest_hop(set), self.lanes[set])
        });
        let best = best_for_the_job.into_iter().max_by_key(|&set| {
            let rest = free - set;
            let link_faults = members(set).filter(|&at| self.devices[at].link_fault_only).count();
            let after = |size| {
                let next = members(rest).combinations(size).map(|taken| set_of(&taken));
                next.map(|taken| self.lanes[taken] + self.lanes[rest - taken]).max().unwrap_or(0)
            };
            let near =
                |set| members(set).tuple_combinations().map(|(a, b)| self.closeness(a, b)).sum::<u32>();
            (
                self.lanes[rest],
                link_faults,
                after(1) + after(2),
                near(set),
                near(rest),
                Reverse(members(set).collect_vec()),
            )
        });
        members(best.unwrap()).collect()
    }
}

#[test]
fn up_to_16_free_devices_the_pick_equals_brute_force() {
    let mut rng = fastrand::Rng::with_seed(7);
    for case in 0..std::env::var("LINKMAP_CASES").map_or(4000, |text| text.parse().unwrap()) {
        let is_full_size = case % 100 == 0;
        let devices = if is_full_size { 16 } else { rng.usize(1..=if case % 10 == 0 { 16 } else { 9 }) };
        let mut topology = random_node(&mut rng, devices);
        // Groups with thin links between them have their weakest cut elsewhere than around one device.
        let group = rng.usize(1..=8);
        for link in topology.links.iter_mut().filter(|_| case % 3 == 0) {
            let [a, b] = [&link.a, &link.b].map(|id| id.parse::<usize>().unwrap() / group);
            link.lanes *= if a == b { 6 } else { 1 };
        }
        let mut free = (0..devices).filter(|_| is_full_size || rng.u8(..6) > 0).collect_vec();
        rng.shuffle(&mut free);
        let size = rng.usize(..=free.len());
        let must_include = &free[..if is_full_size || rng.bool() { 0 } else { rng.usize(..=size) }];
        let request = Request { free: &free, must_include, size, require_links: rng.u8(..4) == 0 };

        let (graph, node) = (Graph::new(&topology), Node::new(&topology));
        assert_eq!(pick(&graph, request), node.pick(request), "{request:?} {topology:?}");
        let any = free[..size].iter().map(|at| 1 << at).sum();
        assert_eq!(rate(&graph, &free[..size]).width, u64::from(node.width(any)), "{any:b} {topology:?}");
    }
}
