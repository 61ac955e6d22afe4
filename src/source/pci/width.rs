//! Judges the width of a card's PCIe links.

use crate::{
    history::{Finding, KnownCard, KnownCards, PCIE},
    host::pcie::{PciePath, Width},
    model::{Address, count_lanes},
};

/// Says how wide a card's own link is, by its driver.
#[derive(Clone, Copy)]
pub struct DriverWidth {
    pub width: Width,
    pub is_at_full_speed: bool,
}

/// Says how wide one link is.
#[derive(Clone, Copy)]
pub struct LinkWidth {
    width: Width,
    /// The address of its lower end, unless it is the card's own.
    above: Option<Address>,
    /// Is true if a hypervisor hides the slot, which may then be narrower than those of other cards.
    is_virtual: bool,
}

/// Lists the widths of a card's links, from its own upwards. The driver's word counts where sysfs shows no real port.
pub fn read(
    path: Option<&PciePath>,
    model: Option<&str>,
    by_driver: Option<DriverWidth>,
) -> Vec<Option<LinkWidth>> {
    let mut widths = Vec::new();
    if let Some(path) = path {
        for (at, (link, width)) in path.links.iter().zip(path.widths(model)).enumerate() {
            widths.push(width.map(|width| LinkWidth {
                width,
                above: (at > 0).then_some(link.address),
                is_virtual: false,
            }));
        }
    }
    widths.resize(widths.len().max(1), None);
    if let Some(DriverWidth { width, is_at_full_speed }) = by_driver
        && widths[0].is_none()
        && (is_at_full_speed || path.is_some_and(|path| !path.narrows_at_idle(model)))
    {
        let is_virtual = path.and_then(|path| path.links.first()).is_some_and(|link| link.is_virtual());
        widths[0] = Some(LinkWidth { width, above: None, is_virtual });
    }
    widths
}

/// Takes in each card's `widths`. A link is at fault if it is narrower than its ends allow, and than it or the same
/// link of another card of the model has been.
pub fn record<'a>(known: &mut KnownCards, widths: impl Fn(&KnownCard) -> Option<&'a Vec<Option<LinkWidth>>>) {
    for card in known.cards.values_mut() {
        let Some(widths) = widths(card).filter(|widths| widths.iter().any(Option::is_some)) else { continue };
        card.pcie_lanes.resize(widths.len(), 0);
        for (most, link) in card.pcie_lanes.iter_mut().zip(widths) {
            *most = link.map_or(*most, |link| link.width.lanes.max(*most));
        }
    }
    let mut findings = Vec::new();
    for (key, card) in &known.cards {
        let links = widths(card).into_iter().flatten().enumerate();
        for (at, link) in links.filter_map(|(at, link)| Some((at, (*link)?))) {
            let like = known.cards.values().filter(|other| {
                other.info.model == card.info.model
                    && other.pcie_lanes.len() == card.pcie_lanes.len()
                    && !link.is_virtual
            });
            let of_others = like.map(|other| other.pcie_lanes[at]).max().unwrap_or(0);
            findings.push((key.clone(), at, judge(link, card.pcie_lanes[at], of_others)));
        }
    }
    for (key, at, cause) in findings {
        known.card(&key).note(&format!("{PCIE}/{at}"), cause.map(Finding::Degraded));
    }
}

/// Says what is wrong with a link, given the most lanes that it has had, and that those like it have.
fn judge(
    LinkWidth { width: Width { lanes, allowed }, above, .. }: LinkWidth,
    own: u32,
    of_others: u32,
) -> Option<String> {
    let expected = allowed.min(own.max(of_others));
    (lanes < expected).then(|| {
        let link =
            above.map_or("its PCIe link".into(), |address| format!("the PCIe link above it, to {address},"));
        let relation = if own >= expected { "down from" } else { "where other cards of its model have" };
        format!("{link} has {}, {relation} {expected}", count_lanes(lanes.into()))
    })
}
