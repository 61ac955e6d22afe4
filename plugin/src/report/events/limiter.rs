//! Limits how often Events are sent, for each problem and for the node. No I/O.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

/// The node may send this many at once, and then one in each `PERIOD`.
const BURST: u32 = 25;
const PERIOD: Duration = Duration::from_secs(10);
/// A problem that comes and goes is sent at most once in this time.
const REPEAT_AFTER: Duration = Duration::from_secs(600);

/// Remembers what has been sent.
pub struct Limiter {
    /// Says when the node will have its whole burst again.
    refilled_at: Instant,
    /// Maps a problem to when it was sent, and whether it has lasted ever since.
    sent: HashMap<String, (Instant, bool)>,
}

impl Limiter {
    pub fn new(now: Instant) -> Self {
        Self { refilled_at: now, sent: HashMap::new() }
    }

    /// Takes in which problems there are now.
    pub fn set_standing<'a>(&mut self, keys: impl Iterator<Item = &'a String>, now: Instant) {
        let standing: HashSet<_> = keys.collect();
        self.sent.retain(|key, (time, has_lasted)| {
            *has_lasted &= standing.contains(key);
            *has_lasted || now - *time < REPEAT_AFTER
        });
    }

    /// Says whether to send this problem now, and if so counts it as sent.
    pub fn try_send(&mut self, key: &str, now: Instant) -> bool {
        let refilled_at = self.refilled_at.max(now) + PERIOD;
        let may_send = !self.sent.contains_key(key) && refilled_at - now <= PERIOD * BURST;
        if may_send {
            self.refilled_at = refilled_at;
            self.sent.insert(key.to_owned(), (now, true));
        }
        may_send
    }

    /// Lets a problem be sent again, after an attempt that failed.
    pub fn forget(&mut self, key: &str) {
        self.sent.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the seconds of an hour at which any of the problems of that second is sent.
    fn sent_at(problems: impl Fn(u64) -> Vec<String>) -> Vec<u64> {
        let start = Instant::now();
        let mut limiter = Limiter::new(start);
        let mut sent = Vec::new();
        for second in 0..3600 {
            let keys = problems(second);
            let now = start + Duration::from_secs(second);
            limiter.set_standing(keys.iter(), now);
            sent.extend(keys.iter().filter(|key| limiter.try_send(key, now)).map(|_| second));
        }
        sent
    }

    #[test]
    fn a_standing_problem_is_sent_once_and_one_that_flaps_every_ten_minutes() {
        assert_eq!(sent_at(|_| vec!["a".into()]), [0]);
        let flapping = sent_at(|second| vec!["a".into(); (second as usize + 1) % 2]);
        assert_eq!(flapping, [0, 600, 1200, 1800, 2400, 3000]);
    }

    #[test]
    fn problems_beyond_the_burst_wait_their_turn() {
        let sent = sent_at(|_| (0..28).map(|key| key.to_string()).collect());
        assert_eq!(sent[23..], [0, 0, 10, 20, 30]);
    }
}
