//! Limits how long the reservations of an unbound pod count.
//!
//! Whoever may edit a pod can write a reservation into it, and a new one each time that the last runs out. So all
//! of a pod's reservations share one allowance. A real one lasts milliseconds, unless its manager dies.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

/// A pod's reservations count this long in all.
pub const RESERVATION_LIFE: Duration = Duration::from_secs(30);

/// The allowance of each unbound pod that has had a reservation, by UID.
#[derive(Default)]
pub struct Allowances(HashMap<String, Allowance>);

enum Allowance {
    /// The pod has a reservation, which counts until then.
    Until(Instant),
    /// No reservation of the pod counts now. A new one would count this long.
    Left(Duration),
}

impl Allowances {
    /// Notes whether the pod has a reservation now, and says whether it has one that counts.
    pub fn counts(&mut self, uid: &str, is_reserving: bool, now: Instant) -> bool {
        let left = match self.0.get(uid) {
            Some(Allowance::Until(end)) => *end - now,
            Some(Allowance::Left(left)) => *left,
            None if is_reserving => RESERVATION_LIFE,
            None => return false,
        };
        let counts = is_reserving && !left.is_zero();
        let allowance = if counts { Allowance::Until(now + left) } else { Allowance::Left(left) };
        self.0.insert(uid.to_owned(), allowance);
        counts
    }

    /// Gives the pod a new allowance.
    pub fn forget(&mut self, uid: &str) {
        self.0.remove(uid);
    }

    /// Returns the pods whose reservations have just stopped counting.
    pub fn expire(&mut self, now: Instant) -> Vec<String> {
        let mut expired = Vec::new();
        for (uid, allowance) in &mut self.0 {
            if matches!(allowance, Allowance::Until(end) if *end <= now) {
                *allowance = Allowance::Left(Duration::ZERO);
                expired.push(uid.clone());
            }
        }
        expired
    }
}
