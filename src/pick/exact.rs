//! Searches by trying every candidate.

use super::{candidate::Candidate, objective::Best};

/// This is candidates times free devices for 8 of 16, the costliest request on 16 devices.
const BUDGET: usize = 12_870 * 16;

/// Says whether there are few enough candidates to try them all.
pub fn is_affordable(free: usize, optional: usize, wanted: usize) -> bool {
    let mut candidates = 1;
    (0..wanted.min(optional - wanted)).all(|chosen| {
        candidates = candidates * (optional - chosen) / (chosen + 1);
        candidates * free <= BUDGET
    })
}

pub fn search(candidate: &mut Candidate, optional: &[usize], wanted: usize, best: &mut Best) {
    let unwanted = optional.len() - wanted;
    // For a large pick it is less work to start with everything and choose what to leave out.
    if unwanted < wanted {
        optional.iter().for_each(|&device| candidate.toggle(device));
        // Starting with the last devices finds the winner of a tie first, so that the others need no rating.
        let last_first: Vec<_> = optional.iter().rev().copied().collect();
        toggle_every_choice(candidate, &last_first, unwanted, best);
    } else {
        toggle_every_choice(candidate, optional, wanted, best);
    }
}

fn toggle_every_choice(candidate: &mut Candidate, devices: &[usize], count: usize, best: &mut Best) {
    if count == 0 {
        return best.consider(candidate);
    }
    for (at, &device) in devices[..=devices.len() - count].iter().enumerate() {
        if count == 1 && best.rules_out(candidate, device) {
            continue;
        }
        candidate.toggle(device);
        toggle_every_choice(candidate, &devices[at + 1..], count - 1, best);
        candidate.toggle(device);
    }
}
