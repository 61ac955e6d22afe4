//! Simulates jobs on a fleet, for `evaluate` and for the fleet benchmark. No I/O.
//!
//! The real code rates the nodes and picks the cards, and the scheduler is a model. Jobs end at random, as many as
//! keep the fleet at its load.

pub mod choosers;
mod terms;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use itertools::Itertools;
use linkmap::{
    model::{Graph, Topology},
    pick::{Request, pick, rate, rate_idle},
};
use serde::Serialize;

pub const MAX_NODES: usize = 1000;
pub const MAX_CARDS: usize = Cards::BITS as usize;
pub const SEEDS: u64 = 5;
/// This many jobs count in each run.
const JOBS: usize = 4500;
/// Before those, this many jobs for each 16 cards fill the fleet.
const WARM_UP: usize = 25;

/// The scheduler gives a node up to this many points for a pod's preferred node affinities.
const AFFINITY_POINTS: u64 = 200;
/// It ignores extended resources, but spreads pods by their CPUs and memory. A job is taken to ask for its share of
/// seven eighths of those, so a full node loses this many points.
const SPREADING_POINTS: u64 = 88;

/// A set of a node's cards, with a bit for each.
type Cards = u32;

/// Describes one kind of node. Its unhealthy cards are never free.
pub struct Machine {
    pub topology: Topology,
    pub graph: Graph,
    pub healthy: Vec<usize>,
}

/// The nodes of a simulation.
#[derive(Default)]
pub struct Fleet {
    pub machines: Vec<Machine>,
    /// Gives each node's position in `machines`.
    pub nodes: Vec<usize>,
}

/// Describes the jobs that come.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    /// Each job takes one of these numbers of cards, at random.
    pub sizes: &'a [usize],
    /// Gives the share of the cards that are in use, in percent.
    pub load: usize,
}

/// Chooses the node and the cards for each job. Its answers must depend on nothing but the arguments.
pub trait Chooser {
    type Score: Points;

    /// Says what a job would get of these free cards, which are enough in number, unless it cannot run on them.
    fn offer(&mut self, machine: &Machine, free: &[usize], size: usize)
    -> Result<Option<Offer<Self::Score>>>;
}

/// Marks the score that a chooser gives a node.
pub trait Points: Copy {
    /// Turns the scores of all nodes on which a job can run into the scheduler's points.
    fn points(scores: &[Self]) -> Vec<u64>;
}

/// This is the sum of the weights of the affinities that a node matches.
impl Points for u64 {
    fn points(scores: &[Self]) -> Vec<u64> {
        let best = scores.iter().copied().fold(1, u64::max);
        scores.iter().map(|score| AFFINITY_POINTS * score / best).collect()
    }
}

/// What a job would get on one node.
pub struct Offer<S> {
    pub score: S,
    /// Lists its cards, unless they are taken at random.
    pub cards: Option<Vec<usize>>,
}

/// Describes what the jobs of several cards have got.
#[derive(Clone, Serialize)]
pub struct Outcome {
    /// Maps each size to its jobs' mean width.
    pub widths: BTreeMap<usize, f64>,
    /// Is their width as a share of the best that an idle node has. It leaves out the sizes that no node can link.
    pub percent_of_best: Option<f64>,
    /// Counts the jobs whose cards links do not connect.
    pub percent_unconnected: f64,
    /// Counts the jobs that no node could take when they came, though the fleet was below its load.
    pub percent_waited: f64,
}

/// Describes what one job of several cards has got.
pub struct Job {
    size: usize,
    width: u64,
    has_waited: bool,
}

impl Machine {
    /// Returns the plugin's pick.
    pub fn pick(&self, free: &[usize], size: usize) -> Vec<usize> {
        pick(&self.graph, Request { free, size, ..Request::default() })
    }
}

impl Fleet {
    /// Adds `count` nodes of one kind.
    pub fn add(&mut self, topology: Topology, count: usize) -> Result<()> {
        let healthy = topology.devices.iter().positions(|card| card.healthy).collect_vec();
        ensure!(!healthy.is_empty(), "it has no card that can be used whole");
        ensure!(topology.devices.len() <= MAX_CARDS, "it is over the limit of {MAX_CARDS} cards in a node");
        ensure!(
            count <= MAX_NODES - self.nodes.len(),
            "the fleet is over the limit of {MAX_NODES} nodes; divide all counts by the same number"
        );
        let graph = Graph::new(&topology);
        let known =
            self.machines.iter().position(|machine| machine.graph == graph && machine.healthy == healthy);
        self.nodes.extend([known.unwrap_or(self.machines.len())].repeat(count));
        self.machines.extend(known.is_none().then_some(Machine { topology, graph, healthy }));
        Ok(())
    }

    pub fn machine(&self, node: usize) -> &Machine {
        &self.machines[self.nodes[node]]
    }

    pub fn cards(&self) -> usize {
        self.nodes.iter().map(|&kind| self.machines[kind].healthy.len()).sum()
    }

    /// Returns the greatest width that an idle node has for a job.
    pub fn best_width(&self, size: usize) -> u64 {
        let large = self.machines.iter().filter(|machine| machine.healthy.len() >= size);
        large.map(|machine| rate_idle(&machine.graph, &machine.healthy, size, false).width).max().unwrap_or(0)
    }

    /// Runs the simulation once for each seed, and returns the jobs of several cards.
    pub fn simulate<C: Chooser>(&self, chooser: C, workload: Workload) -> Result<Vec<Vec<Job>>> {
        let mut offers = Offers { fleet: self, chooser, known: HashMap::new() };
        (0..SEEDS).map(|seed| run(&mut offers, workload, seed)).collect()
    }

    /// Sums up jobs, of which there must be some.
    pub fn outcome<'a>(&self, jobs: impl IntoIterator<Item = &'a Job>) -> Outcome {
        let jobs = jobs.into_iter().collect_vec();
        let percent = |count: usize| 100.0 * count as f64 / jobs.len() as f64;
        let by_size: BTreeMap<_, _> =
            jobs.iter().map(|job| (job.size, job.width)).into_group_map().into_iter().collect();
        let (mut widths, mut shares, mut linkable) = (BTreeMap::new(), 0.0, 0);
        for (size, all) in by_size {
            let (sum, best) = (all.iter().sum::<u64>() as f64, self.best_width(size));
            widths.insert(size, sum / all.len() as f64);
            if best > 0 {
                (shares, linkable) = (shares + sum / best as f64, linkable + all.len());
            }
        }
        Outcome {
            widths,
            percent_of_best: (linkable > 0).then(|| 100.0 * shares / linkable as f64),
            percent_unconnected: percent(jobs.iter().filter(|job| job.width == 0).count()),
            percent_waited: percent(jobs.iter().filter(|job| job.has_waited).count()),
        }
    }
}

/// A score, with the cards unless they are taken at random. It is missing if the job cannot run on the node.
type KnownOffer<S> = Option<(S, Option<Cards>)>;

/// Remembers a chooser's answers, since a fleet has few kinds of node and the same cards keep coming free.
struct Offers<'a, C: Chooser> {
    fleet: &'a Fleet,
    chooser: C,
    known: HashMap<(usize, Cards, usize), KnownOffer<C::Score>>,
}

impl<C: Chooser> Offers<'_, C> {
    fn get(&mut self, node: usize, free: Cards, size: usize) -> Result<KnownOffer<C::Score>> {
        if (free.count_ones() as usize) < size {
            return Ok(None);
        }
        let key = (self.fleet.nodes[node], free, size);
        if let Some(&known) = self.known.get(&key) {
            return Ok(known);
        }
        let offer = self.chooser.offer(self.fleet.machine(node), &members(free), size)?;
        let offer = offer.map(|Offer { score, cards }| (score, cards.as_deref().map(set_of)));
        Ok(*self.known.entry(key).or_insert(offer))
    }
}

fn run<C: Chooser>(
    offers: &mut Offers<C>,
    Workload { sizes, load }: Workload,
    seed: u64,
) -> Result<Vec<Job>> {
    let fleet = offers.fleet;
    let (total, warm_up) = (fleet.cards(), WARM_UP * fleet.cards() / 16);
    // These are apart so that every chooser meets the same jobs.
    let (mut arrivals, mut chance) = (Rng::with_seed(seed), Rng::with_seed(!seed));
    let mut free = (0..fleet.nodes.len()).map(|node| set_of(&fleet.machine(node).healthy)).collect_vec();
    let (mut running, mut in_use, mut jobs) = (Vec::<(usize, Cards)>::new(), 0, Vec::new());
    // For each size and node, this has the last offer and the free cards that it was for.
    let mut latest: HashMap<_, _> = sizes.iter().map(|&size| (size, vec![(0, None); free.len()])).collect();

    for number in 0..warm_up + JOBS {
        let size = *arrivals.choice(sizes).context("there are no jobs")?;
        let latest = latest.entry(size).or_default();
        let mut has_waited = false;
        let open = loop {
            // On a small fleet, one job alone can be over the load.
            if running.is_empty() || (in_use + size) * 100 <= total * load {
                for (node, known) in
                    latest.iter_mut().enumerate().filter(|(node, known)| known.0 != free[*node])
                {
                    *known = (free[node], offers.get(node, free[node], size)?);
                }
                let open = latest
                    .iter()
                    .enumerate()
                    .filter_map(|(node, known)| Some((node, known.1?)))
                    .collect_vec();
                if !open.is_empty() {
                    break open;
                }
                ensure!(
                    !running.is_empty(),
                    "no node can take a job of {size} cards; leave that size out of --jobs"
                );
                has_waited = true;
            }
            // A job that waits keeps its place, while others end.
            let (node, cards) = running.swap_remove(chance.usize(..running.len()));
            free[node] |= cards;
            in_use -= cards.count_ones() as usize;
        };

        let points = Points::points(&open.iter().map(|(_, (score, _))| *score).collect_vec());
        let spreading = |node: usize| {
            let cards = fleet.machine(node).healthy.len() as u64;
            SPREADING_POINTS * (u64::from(free[node].count_ones()) - size as u64) / cards
        };
        let best = open.iter().zip(points).max_set_by_key(|((node, _), points)| points + spreading(*node));
        let &(node, (_, cards)) = chance.choice(best).context("no node has any points")?.0;
        let cards = cards.unwrap_or_else(|| {
            let mut any = members(free[node]);
            chance.shuffle(&mut any);
            set_of(&any[..size])
        });
        if size > 1 && number >= warm_up {
            jobs.push(Job {
                size,
                width: rate(&fleet.machine(node).graph, &members(cards)).width,
                has_waited,
            });
        }
        free[node] &= !cards;
        in_use += size;
        running.push((node, cards));
    }
    Ok(jobs)
}

fn set_of(cards: &[usize]) -> Cards {
    cards.iter().map(|card| 1 << card).sum()
}

fn members(cards: Cards) -> Vec<usize> {
    (0..MAX_CARDS).filter(|card| cards >> card & 1 == 1).collect()
}
