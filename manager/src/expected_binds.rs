//! Delays a pod's scores until the pods before it have reserved their cards.
//!
//! The scheduler binds in the background, while it goes on to the next pod. Only the bind says which node it chose,
//! so scores that came first would count the same cards twice.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

/// A bind comes within this time, unless the scheduler is starved or its pod waits for a volume or a gang.
const PROMPT: Duration = Duration::from_millis(10);
/// No pod is waited for longer than this.
const DEADLINE: Duration = Duration::from_secs(1);
/// Waits for binds that are not prompt may take one part in this many of the time.
const TIME_PER_WAIT: u32 = 10;
/// They may take that part of so long a time at once.
const WINDOW: Duration = Duration::from_secs(20);

/// The pods that fit on some node, and for which no cards are reserved yet.
#[derive(Default)]
pub struct ExpectedBinds(watch::Sender<Queue>);

#[derive(Default)]
struct Queue {
    /// Lists each pod's UID with its deadline, in the order in which they came.
    pods: Vec<(String, Instant)>,
    /// Says when the waits for late binds will have been only their part of the time.
    paid_off: Option<Instant>,
}

impl Queue {
    fn before(&self, uid: &str) -> &[(String, Instant)] {
        &self.pods[..self.pods.iter().position(|(other, _)| other == uid).unwrap_or(self.pods.len())]
    }

    /// Returns until when a pod should wait, if at all.
    fn deadline(&self, uid: &str, now: Instant) -> Option<Instant> {
        let debt = self.paid_off.map_or(Duration::ZERO, |time| time - now);
        let last = self.before(uid).iter().map(|(_, deadline)| *deadline).max()?;
        Some(last.min(now + WINDOW.saturating_sub(debt) / TIME_PER_WAIT)).filter(|&deadline| deadline > now)
    }
}

impl ExpectedBinds {
    /// Notes that cards will soon be reserved for the pod.
    pub fn add(&self, uid: &str) {
        let now = Instant::now();
        self.0.send_modify(|Queue { pods, .. }| {
            pods.retain(|(_, deadline)| *deadline > now);
            match pods.iter_mut().find(|(other, _)| other == uid) {
                Some((_, deadline)) => *deadline = now + DEADLINE,
                None => pods.push((uid.to_owned(), now + DEADLINE)),
            }
        });
    }

    /// Notes that the pod has its reservation, or will get none.
    pub fn remove(&self, uid: &str) {
        self.0.send_modify(|queue| queue.pods.retain(|(other, _)| other != uid));
    }

    /// Waits for the pods that came before this one, and gives up on those that take too long.
    pub async fn wait_for_earlier(&self, uid: &str) {
        let start = Instant::now();
        let Some(deadline) = self.0.borrow().deadline(uid, start) else { return };
        let mut queue = self.0.subscribe();
        let has_timed_out =
            timeout_at(deadline, queue.wait_for(|queue| queue.before(uid).is_empty())).await.is_err();
        let lost = if has_timed_out { start.elapsed() } else { start.elapsed().saturating_sub(PROMPT) };
        self.0.send_modify(|queue| {
            let late = queue.before(uid).len();
            queue.pods.drain(..late);
            queue.paid_off = Some(queue.paid_off.unwrap_or(start).max(start) + lost * TIME_PER_WAIT);
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    async fn wait(binds: &ExpectedBinds, uid: &str) -> Duration {
        let start = Instant::now();
        binds.wait_for_earlier(uid).await;
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_waits_only_for_earlier_ones_and_only_until_they_are_reserved() {
        let binds = ExpectedBinds::default();
        ["a", "b", "c"].into_iter().for_each(|uid| binds.add(uid));
        assert_eq!(wait(&binds, "a").await, Duration::ZERO);
        let reserve = async {
            sleep(Duration::from_millis(300)).await;
            binds.remove("a");
        };
        assert_eq!(tokio::join!(wait(&binds, "b"), reserve).0, Duration::from_millis(300));
        assert_eq!(wait(&binds, "c").await, Duration::from_millis(700));
        assert_eq!(wait(&binds, "c").await, Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn binds_that_are_slow_or_never_come_cost_a_tenth_of_the_time_and_no_later_pod_its_wait() {
        for delay in [Duration::from_millis(300), Duration::from_secs(3600)] {
            let binds = std::sync::Arc::new(ExpectedBinds::default());
            let (start, mut waited) = (Instant::now(), Duration::ZERO);
            for uid in (0..5000).map(|pod| pod.to_string()) {
                binds.add(&uid);
                waited += wait(&binds, &uid).await;
                let binds = binds.clone();
                tokio::spawn(async move {
                    sleep(delay).await;
                    binds.remove(&uid);
                });
                sleep(Duration::from_millis(5)).await;
            }
            assert!(waited <= (start.elapsed() + WINDOW) / TIME_PER_WAIT + 10 * PROMPT, "{waited:?}");

            sleep(WINDOW + DEADLINE).await;
            binds.add("late");
            assert_eq!(wait(&binds, "next").await, DEADLINE);
        }
    }
}
