//! Runs the simulation of `evaluate` on two fleets, also for labels and DRA. `LINKMAP_PLOT` names a file for the chart.
//! With `LINKMAP_SCHEDULER=real`, the real scheduler takes the place of the model, which needs root.

mod dra;
mod fleets;
mod plot;
mod real;

use anyhow::Result;
use itertools::Itertools;
use kubectl_linkmap::simulation::{
    Chooser, Fleet, Job, Machine, Offer, Outcome, Workload,
    choosers::{Counts, Manager, Plugin, Ranking},
};
use linkmap::pick::mesh;

use self::{
    dra::Dra,
    fleets::{MIXED, PARTIAL_MESHES},
};

const CARDS: usize = 8;
const NODES: usize = 40;
const SIZES: [usize; 5] = [1, 1, 2, 2, 4];
const LOADS: [usize; 3] = [50, 70, 90];
const PLOTTED_LOAD: usize = 70;

type Simulate = fn(&Fleet, Workload) -> Result<Vec<Vec<Job>>>;

const CHOOSERS: [(&str, Simulate); 8] = [
    ("counts alone", |fleet, workload| fleet.simulate(Counts, workload)),
    ("the plugin", |fleet, workload| fleet.simulate(Plugin, workload)),
    ("the plugin with labels", |fleet, workload| fleet.simulate(Labels, workload)),
    ("the plugin with ranking", |fleet, workload| fleet.simulate(Ranking::of_chart()?, workload)),
    ("DRA, a bare count", |fleet, workload| fleet.simulate(Dra::Count, workload)),
    ("DRA, links preferred", |fleet, workload| fleet.simulate(Dra::Prefer, workload)),
    ("DRA, links required", |fleet, workload| fleet.simulate(Dra::Require, workload)),
    ("the manager", |fleet, workload| fleet.simulate(Manager::default(), workload)),
];

/// Prefers nodes by the terms of deploy/examples/linked-pod.yaml, for each job's size.
struct Labels;

impl Chooser for Labels {
    type Score = u64;

    fn offer(&mut self, machine: &Machine, free: &[usize], size: usize) -> Result<Option<Offer<u64>>> {
        let has_mesh = |among| u64::from(mesh::largest(&machine.graph, among).size >= size);
        let score = 100 * has_mesh(free) + 50 * has_mesh(&machine.healthy);
        Ok(Some(Offer { score, cards: Some(machine.pick(free, size)) }))
    }
}

fn figures(outcome: &Outcome) -> [f64; 3] {
    [outcome.percent_of_best.unwrap(), outcome.percent_unconnected, outcome.percent_waited]
}

fn main() {
    if std::env::var_os("LINKMAP_SCHEDULER").is_some_and(|which| which == "real") {
        return real::main();
    }
    println!("Each cell has the percentages of width, of unconnected jobs and of jobs that waited.");
    let mut panels = Vec::new();
    for recipe in [MIXED, PARTIAL_MESHES] {
        println!("\n{:<24}{}", recipe.0, LOADS.map(|load| format!("{load:>26}% in use")).concat());
        let (fleet, mut rows) = (recipe.fleet(), Vec::new());
        for (name, simulate) in CHOOSERS {
            print!("{name:<24}");
            for load in LOADS {
                let runs = simulate(&fleet, Workload { sizes: &SIZES, load }).unwrap();
                let means = figures(&fleet.outcome(runs.iter().flatten()));
                let runs = runs.iter().map(|run| figures(&fleet.outcome(run))).collect_vec();
                print!(" ");
                for (at, mean) in means.iter().enumerate() {
                    print!(
                        " {mean:>5.1} ±{:.1}",
                        runs.iter().map(|run| (run[at] - mean).abs()).fold(0.0, f64::max)
                    );
                }
                rows.extend((load == PLOTTED_LOAD).then_some((name, means)));
            }
            println!();
        }
        panels.push((recipe.0, rows));
    }
    if let Some(path) = std::env::var_os("LINKMAP_PLOT") {
        std::fs::write(path, plot::plot(&panels)).unwrap();
    }
}
