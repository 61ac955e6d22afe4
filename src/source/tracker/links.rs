//! Finds the links between cards from where their ports lead. No I/O.

use itertools::Itertools;

use crate::{
    history::{KnownCard, Port},
    model::Link,
};

/// Returns the links. A link is as wide as the narrower of its ends says, and a switch links every two of its cards.
pub fn between(cards: &[&KnownCard]) -> Vec<Link> {
    with_more_ports(cards, |_| 0)
}

/// Returns the links that there would be if each card had this many `more` ports, wherever they are of most use.
pub fn with_more_ports(cards: &[&KnownCard], more: impl Fn(&KnownCard) -> usize) -> Vec<Link> {
    let direct =
        |from: &KnownCard, to: &KnownCard| from.ports.iter().filter(|port| port.leads_to(&to.info)).count();
    let link = |(a, b): (&&KnownCard, &&KnownCard)| {
        let lanes = (direct(a, b) + more(a)).min(direct(b, a) + more(b))
            + (switch_ports(a) + more(a)).min(switch_ports(b) + more(b));
        (lanes > 0).then(|| Link::new(&a.info.id, &b.info.id, lanes as u32))
    };
    cards.iter().sorted_by_key(|card| &card.info.id).tuple_combinations().filter_map(link).collect()
}

pub fn switch_ports(card: &KnownCard) -> usize {
    card.ports.iter().filter(|port| **port == Port::Switch).count()
}
