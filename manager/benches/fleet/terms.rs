//! Scores a node as the stock scheduler does for the affinities of the chart's policy.

use itertools::Itertools;
use serde::Deserialize;

/// The chart's `files/ranking.yaml`.
#[derive(Deserialize)]
pub struct Terms {
    links: Vec<Term>,
    pack: Vec<Term>,
}

#[derive(Deserialize)]
struct Term {
    min: Option<usize>,
    max: Option<usize>,
    weight: u64,
    all: Vec<String>,
}

impl Terms {
    pub fn of_chart() -> Self {
        serde_saphyr::from_str(include_str!("../../../deploy/helm/linkmap/files/ranking.yaml")).unwrap()
    }

    /// Sums the weights of the terms for a pod of `size` cards that a node with these facts matches.
    pub fn score(&self, size: usize, facts: &[(String, u64)]) -> u64 {
        let holds = |test: &String| {
            let test = test.replace("-N", &format!("-{size}"));
            let (name, operator, limit) = test.split(' ').collect_tuple().unwrap();
            let limit: u64 = limit.parse().unwrap();
            let is_within = |value| if operator == "Gt" { value > limit } else { value < limit };
            facts.iter().any(|(fact, value)| fact == name && is_within(*value))
        };
        let applies = |term: &&Term| (term.min.unwrap_or(2)..=term.max.unwrap_or(usize::MAX)).contains(&size);
        let terms = self.links.iter().chain(&self.pack).filter(applies);
        terms.filter(|term| term.all.iter().all(holds)).map(|term| term.weight).sum()
    }
}
