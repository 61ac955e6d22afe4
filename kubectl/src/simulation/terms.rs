//! Scores a node as the stock scheduler does for the affinities of the chart's policy.

use anyhow::{Context, Result};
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
    all: Vec<Comparison>,
}

/// Compares a fact with a number, as in `free-width-N Gt 3`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Comparison {
    fact: String,
    is_greater: bool,
    limit: u64,
}

impl TryFrom<String> for Comparison {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let (fact, operator, limit) = text.split(' ').collect_tuple().context("expected three words")?;
        Ok(Self { fact: fact.into(), is_greater: operator == "Gt", limit: limit.parse()? })
    }
}

impl Terms {
    pub fn of_chart() -> Result<Self> {
        Ok(serde_saphyr::from_str(include_str!("../../../deploy/helm/linkmap/files/ranking.yaml"))?)
    }

    /// Sums the weights of the terms for a pod of `size` cards that a node with these facts matches.
    pub fn score(&self, size: usize, facts: &[(String, u64)]) -> u64 {
        // The policy rounds down to a size that has a label.
        let size = if size >= 16 { 16 } else { size.min(8) };
        let holds = |Comparison { fact, is_greater, limit }: &Comparison| {
            let name = fact.replace("-N", &format!("-{size}"));
            let is_within = |value| if *is_greater { value > limit } else { value < limit };
            facts.iter().any(|(fact, value)| *fact == name && is_within(value))
        };
        let applies = |term: &&Term| (term.min.unwrap_or(2)..=term.max.unwrap_or(usize::MAX)).contains(&size);
        let terms = self.links.iter().chain(&self.pack).filter(applies);
        terms.filter(|term| term.all.iter().all(holds)).map(|term| term.weight).sum()
    }
}
