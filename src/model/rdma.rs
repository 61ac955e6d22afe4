//! Pairs cards with their nearest RDMA devices. No I/O.

use itertools::Itertools;

/// Says what a container needs in order to use one RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RdmaAccess {
    pub name: String,
    pub ports: Vec<u32>,
    /// The host path of its verbs node.
    pub node: String,
}

/// Counts the PCIe ancestors that two devices share, if they share a switch: a host bridge, a root port and more.
///
/// Less tells nothing. A virtual machine may have everything behind one bridge, and on some boards a card shares its
/// root with the wrong device.
pub fn shared_ancestors(a: &[String], b: &[String]) -> Option<usize> {
    Some(a.iter().zip(b).take_while(|(a, b)| a == b).count()).filter(|&count| count > 2)
}

/// Returns, for each of the `cards`, the positions of its nearest `devices`. `nearness` rates a card and a device,
/// unless they are not near at all.
///
/// Cards that have the same nearest devices divide those among them in order, and share them if there are too few.
/// If some would be left over, they may not all be for jobs, and each card has them all.
pub fn nearest_devices<T: Ord>(
    cards: usize,
    devices: usize,
    nearness: impl Fn(usize, usize) -> Option<T>,
) -> Vec<Vec<usize>> {
    let nearest = |card: usize| {
        let near = (0..devices).filter(|&device| nearness(card, device).is_some());
        let is_wanted_more =
            |device| (0..cards).any(|other| nearness(other, device) > nearness(card, device));
        near.max_set_by_key(|&device| (nearness(card, device), !is_wanted_more(device)))
    };
    let all = (0..cards).map(nearest).collect_vec();
    let part = |(card, nearest): (usize, &Vec<usize>)| {
        let rivals = all.iter().filter(|other| *other == nearest).count();
        if nearest.len() > rivals && !nearest.len().is_multiple_of(rivals) {
            return nearest.clone();
        }
        let place = all[..card].iter().filter(|other| *other == nearest).count();
        let [start, end] = [place, place + 1].map(|place| place * nearest.len() / rivals);
        nearest.iter().copied().skip(start).take((end - start).max(1)).collect()
    };
    all.iter().enumerate().map(part).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each card's text has a digit for its nearness to each device, where 0 is not near.
    fn pairs(cards: &str) -> String {
        let rows = cards.split(' ').map(str::as_bytes).collect_vec();
        let nearness = |card: usize, device: usize| Some(rows[card][device]).filter(|&digit| digit != b'0');
        let nearest = nearest_devices(rows.len(), rows[0].len(), nearness);
        nearest.iter().map(|devices| devices.iter().join("")).join("|")
    }

    #[test]
    fn cards_on_one_switch_divide_its_devices() {
        for (cards, expected) in [
            ("10 01", "0|1"),
            ("11 11", "0|1"),
            ("1111 1111", "01|23"),
            ("111 111", "012|012"),
            ("11 11 11 11", "0|0|1|1"),
            ("21 11 00", "0|1|"),
            ("2 1", "0|0"),
        ] {
            assert_eq!(pairs(cards), expected, "{cards}");
        }
    }

    #[test]
    fn a_card_with_a_near_device_gets_only_nearest_ones_and_at_least_one() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let (cards, devices) = (rng.usize(..9), rng.usize(..9));
            let rows = (0..cards)
                .map(|_| (0..devices).map(|_| rng.u8(..3).checked_sub(1)).collect_vec())
                .collect_vec();
            for (row, given) in
                rows.iter().zip(nearest_devices(cards, devices, |card, device| rows[card][device]))
            {
                let best = row.iter().copied().max().flatten();
                assert_eq!(given.is_empty(), best.is_none(), "{rows:?}");
                assert!(given.iter().all(|&device| row[device] == best), "{rows:?}");
            }
        }
    }
}
