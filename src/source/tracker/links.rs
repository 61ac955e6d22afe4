//! Finds the links between cards from where their ports lead. No I/O.

use itertools::Itertools;

use super::fabric;
use crate::{
    history::{KnownCard, KnownCards, Port},
    model::Link,
};

/// Returns the links. A link is as wide as the narrower of its ends says, and a switch links every two cards that
/// the fabric joins.
pub fn between(cards: &[&KnownCard]) -> Vec<Link> {
    with_more_ports(cards, |_| 0)
}

/// Returns the links that there would be if each card had this many `more` ports, wherever they are of most use.
pub fn with_more_ports(cards: &[&KnownCard], more: impl Fn(&KnownCard) -> usize) -> Vec<Link> {
    find(cards, more, fabric::joins)
}

/// Returns the links that the ports show, whatever the fabric says.
pub fn as_wired(cards: &[&KnownCard]) -> Vec<Link> {
    find(cards, |_| 0, |_, _| true)
}

/// Returns the widest links since the boot. What the fabric keeps apart is a fault of its own, and no narrowed link.
pub fn widest(known: &KnownCards) -> Vec<Link> {
    let is_joined = |link: &&Link| {
        known.cards.get(&link.a).zip(known.cards.get(&link.b)).is_none_or(|(a, b)| fabric::joins(a, b))
    };
    known.widest_links.iter().filter(is_joined).cloned().collect()
}

fn find(
    cards: &[&KnownCard],
    more: impl Fn(&KnownCard) -> usize,
    is_joined: fn(&KnownCard, &KnownCard) -> bool,
) -> Vec<Link> {
    let direct =
        |from: &KnownCard, to: &KnownCard| from.ports.iter().filter(|port| port.leads_to(&to.info)).count();
    let link = |(a, b): (&&KnownCard, &&KnownCard)| {
        let switched = (switch_ports(a) + more(a)).min(switch_ports(b) + more(b));
        let lanes =
            (direct(a, b) + more(a)).min(direct(b, a) + more(b)) + if is_joined(a, b) { switched } else { 0 };
        (lanes > 0).then(|| Link::new(&a.info.id, &b.info.id, lanes as u32))
    };
    cards.iter().sorted_by_key(|card| &card.info.id).tuple_combinations().filter_map(link).collect()
}

pub fn switch_ports(card: &KnownCard) -> usize {
    card.ports.iter().filter(|port| **port == Port::Switch).count()
}

/// Says whether the card's links go through a switch. No machine is known whose cards have direct links as well, and
/// on one all links would count as direct.
pub fn is_switched(card: &KnownCard, cards: &[&KnownCard]) -> bool {
    let has_direct_link =
        |card: &KnownCard| cards.iter().any(|other| card.ports.iter().any(|port| port.leads_to(&other.info)));
    switch_ports(card) > 0 && !cards.iter().any(|card| switch_ports(card) > 0 && has_direct_link(card))
}
