//! Says in plain words what a simulation has shown. No I/O.

use itertools::Itertools;
use serde::Serialize;

use crate::simulation::Outcome;

/// A difference of fewer points than this may be chance.
const NOTICEABLE: f64 = 2.0;
/// These vendors' own plugins choose linked cards within a node too.
const PICK_BY_LINKS: [(&str, &str); 2] = [("nvidia", "NVIDIA's"), ("amd", "AMD's")];

/// What jobs get with each way of choosing.
#[derive(Serialize)]
pub struct Outcomes {
    pub counts: Outcome,
    pub plugin: Outcome,
    pub ranking: Outcome,
    pub manager: Outcome,
}

pub struct Verdict {
    pub is_worth_it: bool,
    pub text: String,
}

impl Verdict {
    /// Judges the outcomes for this source's cards. There are none if no job has several cards.
    pub fn of(outcomes: Option<&Outcomes>, source: Option<&str>) -> Self {
        let nothing = |why: &str| Self { is_worth_it: false, text: format!("Nothing to gain: {why}.") };
        let Some(Outcomes { counts, plugin, ranking, manager }) = outcomes else {
            return nothing("every job takes one card");
        };
        let vendor = PICK_BY_LINKS.iter().find(|(name, _)| Some(*name) == source).map(|(_, vendor)| vendor);
        let steps = [
            ("linkmap's plugin", "", counts, plugin, vendor.is_none()),
            ("Ranking", "", plugin, ranking, true),
            ("The manager", ", over ranking,", ranking, manager, true),
        ];
        let sentence = |(who, over, before, after, is_told): (&str, &str, _, _, bool)| {
            Some(format!("{who}{over} {}.", change(before, after).filter(|_| is_told)?))
        };
        let mut lines = steps.into_iter().filter_map(sentence).collect_vec();
        let already = vendor.filter(|_| change(counts, plugin).is_some());
        match (lines.is_empty(), already) {
            (true, None) => {
                nothing("these jobs get the same links, and wait as seldom, whoever chooses their cards")
            }
            (true, Some(vendor)) => nothing(&format!(
                "only the choice of cards within a node matters, and {vendor} own plugin goes by links too"
            )),
            (false, _) => {
                let note = |vendor| {
                    format!("{vendor} own plugin goes by links too, so compare with the row of the plugin.")
                };
                lines.splice(..0, already.map(note));
                Self { is_worth_it: true, text: lines.join("\n") }
            }
        }
    }
}

/// Describes each noticeable change, if any of them is for the better.
fn change(before: &Outcome, after: &Outcome) -> Option<String> {
    let figures = [
        ("the share of the best width", before.percent_of_best.zip(after.percent_of_best), true),
        ("the jobs that wait", Some((before.percent_waited, after.percent_waited)), false),
    ];
    let changes = figures.into_iter().filter_map(|(what, figures, more_is_better)| {
        let (before, after) = figures.filter(|(before, after)| (after - before).abs() >= NOTICEABLE)?;
        let verb = if after > before { "raises" } else { "lowers" };
        Some((more_is_better == (after > before), format!("{verb} {what} from {before:.0}% to {after:.0}%")))
    });
    let (gains, losses): (Vec<_>, Vec<_>) = changes.partition(|(is_gain, _)| *is_gain);
    let [gains, losses] = [gains, losses].map(|all| all.into_iter().map(|(_, text)| text).join(", and "));
    (!gains.is_empty()).then(|| if losses.is_empty() { gains } else { format!("{gains}, but {losses}") })
}
