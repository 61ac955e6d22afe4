//! Remembers what each subject was last told, and limits how often Events are sent, for it and for the node. No I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// The node may send 25 Events at once, and then one in 10 s.
const OF_NODE: Rate = Rate { burst: 25, period: Duration::from_secs(10) };
/// One subject may send fewer, so that a flapping link does not use up the node's Events.
const OF_SUBJECT: Rate = Rate { burst: 4, period: Duration::from_secs(300) };

struct Rate {
    burst: u32,
    period: Duration,
}

impl Rate {
    /// Returns when the whole burst will be back after one more Event, if there is room for that.
    fn spend(&self, refilled_at: Instant, now: Instant) -> Option<Instant> {
        Some(refilled_at.max(now) + self.period).filter(|&time| time - now <= self.period * self.burst)
    }
}

/// Remembers what has been sent about subjects of the type `S`.
pub struct Limiter<S> {
    /// Says when the node will have its whole burst again.
    refilled_at: Instant,
    /// Maps a subject to its last message, or `None` after a recovery, and to when it will have its whole burst again.
    told: BTreeMap<S, (Option<String>, Instant)>,
}

impl<S: Ord + Clone> Limiter<S> {
    pub fn new(now: Instant) -> Self {
        Self { refilled_at: now, told: BTreeMap::new() }
    }

    /// Lists the subjects whose last Event was of a problem.
    pub fn unrecovered(&self) -> impl Iterator<Item = &S> {
        self.told.iter().filter(|(_, (message, _))| message.is_some()).map(|(subject, _)| subject)
    }

    /// Returns the problem of which a subject was last told, or `Some(None)` after its recovery.
    pub fn last(&self, subject: &S) -> Option<Option<&str>> {
        self.told.get(subject).map(|(message, _)| message.as_deref())
    }

    pub fn may_send(&self, subject: &S, now: Instant) -> bool {
        self.spend(subject, now).is_some()
    }

    /// Counts an Event as sent. It is of a recovery unless it has a `problem`.
    pub fn note_sent(&mut self, subject: &S, problem: Option<&str>, now: Instant) {
        if let Some((of_node, of_subject)) = self.spend(subject, now) {
            self.refilled_at = of_node;
            self.told.insert(subject.clone(), (problem.map(String::from), of_subject));
        }
    }

    /// Forgets the subjects that no longer exist.
    pub fn retain(&mut self, exists: impl Fn(&S) -> bool) {
        self.told.retain(|subject, _| exists(subject));
    }

    fn spend(&self, subject: &S, now: Instant) -> Option<(Instant, Instant)> {
        let of_subject = self.told.get(subject).map_or(now, |(_, refilled_at)| *refilled_at);
        OF_NODE.spend(self.refilled_at, now).zip(OF_SUBJECT.spend(of_subject, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the seconds of 20 minutes at which anything is sent, given whether each subject has a problem then.
    fn sent_at(subjects: u32, has_problem: impl Fn(u64) -> bool) -> Vec<u64> {
        let start = Instant::now();
        let mut limiter = Limiter::new(start);
        let mut sent = Vec::new();
        for second in 0..1200 {
            let (now, problem) = (start + Duration::from_secs(second), has_problem(second).then_some("down"));
            for subject in 0..subjects {
                if limiter.last(&subject).flatten() != problem && limiter.may_send(&subject, now) {
                    limiter.note_sent(&subject, problem, now);
                    sent.push(second);
                }
            }
        }
        sent
    }

    #[test]
    fn a_standing_problem_is_sent_once_and_one_that_flaps_every_five_minutes_until_it_is_over() {
        assert_eq!(sent_at(1, |_| true), [0]);
        assert_eq!(sent_at(1, |second| second < 400 && second % 2 == 0), [0, 1, 2, 3, 300, 600]);
    }

    #[test]
    fn problems_beyond_the_burst_wait_their_turn() {
        assert_eq!(sent_at(28, |_| true)[23..], [0, 0, 10, 20, 30]);
    }
}
