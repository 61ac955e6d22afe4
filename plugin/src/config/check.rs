//! What each key needs of the others. A key that would be ignored is refused instead.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::{Kind, Limit, Rule, Share, Unit};

const MAX_RULES: usize = 256;

pub fn rules(rules: &[Rule]) -> Result<()> {
    ensure!(!rules.is_empty(), "it lists no resources; start with `resources:` and `- source: intel`");
    ensure!(rules.len() <= MAX_RULES, "it is over the limit of {MAX_RULES} resources");
    for (index, one) in rules.iter().enumerate() {
        rule(one).and_then(|()| share(one)).with_context(|| format!("resources[{index}]"))?;
    }
    for ((first, a), (second, b)) in rules.iter().enumerate().tuple_combinations() {
        if let Some(name) = a.name.as_ref().filter(|_| a.name == b.name) {
            bail!("resources[{second}]: resources[{first}] has the name {} too", name.as_str());
        }
        let same_cards = (a.source, &a.file, &a.pattern) == (b.source, &b.file, &b.pattern);
        ensure!(
            !same_cards || a.model.is_some() && b.model.is_some() && a.model != b.model,
            "resources[{second}] offers the cards of resources[{first}] twice; \
             one card belongs to one resource, so give each its own `model`"
        );
    }
    Ok(())
}

fn rule(rule: &Rule) -> Result<()> {
    use Kind::{Cambricon, Dev, File, Intel, Nvidia};
    let source = rule.source.name();
    let keys: [(_, _, &[Kind]); _] = [
        ("unit", rule.unit == Some(Unit::Tile), &[Intel]),
        ("monitoring", rule.monitoring.is_some(), &[Intel]),
        ("by-path", rule.by_path.is_some(), &[Intel]),
        ("file", rule.file.is_some(), &[File]),
        ("match", rule.pattern.is_some(), &[Dev]),
        ("model", rule.model.is_some(), &[Intel, Nvidia, Cambricon, File]),
        ("library", rule.library.is_some(), &[Nvidia, Cambricon]),
        ("cdi", rule.cdi.is_some(), &[Nvidia]),
        ("cdi-kind", rule.cdi_kind.is_some(), &[Nvidia]),
        ("ignore-xids", rule.ignore_xids.is_some(), &[Nvidia]),
        ("recover-after-seconds", rule.recover_after_seconds.is_some(), &[Nvidia]),
        ("console", rule.console.is_some(), &[Cambricon]),
        ("rpmsg", rule.rpmsg.is_some(), &[Cambricon]),
        ("cnmon", rule.cnmon.is_some(), &[Cambricon]),
        ("limit: hami", rule.share.limit == Limit::Hami, &[Nvidia, Dev, File]),
        ("limit: vcuda", rule.share.limit == Limit::Vcuda, &[Nvidia, Dev, File]),
        ("limit: gemini", rule.share.limit == Limit::Gemini, &[Nvidia, Dev, File]),
        ("limit: split", rule.share.limit == Limit::Split, &[Cambricon, Dev, File]),
        ("share.sriov", rule.share.sriov.is_some(), &[Intel, Cambricon]),
    ];
    for (key, is_set, sources) in keys {
        ensure!(!is_set || sources.contains(&rule.source), "`{key}` does not apply to the source {source}");
    }

    let is_own = rule.smarter.is_none();
    ensure!(rule.source != File || rule.file.is_some(), "the source file needs `file`");
    ensure!(rule.source != Dev || rule.pattern.is_some() || !is_own, "the source dev needs `match`");
    ensure!(
        Kind::VENDORS.contains(&rule.source) || rule.name.is_some() || !is_own,
        "the source {source} needs a `name`"
    );
    ensure!(rule.unit != Some(Unit::Tile) || rule.name.is_some(), "`unit: tile` needs a `name`");
    ensure!(rule.cnmon.as_ref().is_none_or(|path| path.starts_with('/')), "`cnmon` must be an absolute path");
    ensure!(
        rule.cdi_kind.is_none() || rule.cdi != Some(false),
        "`cdi-kind` turns CDI on, so it cannot go with `cdi: false`"
    );
    if let Some(prefix) = &rule.assigned_by {
        ensure!(
            linkmap::labels::is_domain(prefix),
            "`assigned-by` must be an annotation prefix, such as linkmap"
        );
    }
    Ok(())
}

fn share(rule: &Rule) -> Result<()> {
    let Share { replicas, policy, sriov, recreate_vfs, memory, card_memory, limit, cores, wait_for_daemon } =
        rule.share;
    let ways = [replicas.is_some(), sriov.is_some(), memory.is_some()];
    ensure!(
        ways.into_iter().filter(|&way| way).count() <= 1,
        "share: choose one of `replicas`, `sriov` and `memory`"
    );
    let needs = [
        (replicas == Some(0) || sriov == Some(0), "a count", false, "to be at least 1"),
        (policy.is_some(), "`policy`", replicas.or(sriov).is_some(), "`replicas` or `sriov`"),
        (recreate_vfs, "`recreate-vfs`", sriov.is_some(), "`sriov`"),
        (sriov.is_some(), "`sriov`", rule.unit != Some(Unit::Tile), "whole cards, not tiles"),
        (card_memory.is_some(), "`card-memory`", memory.is_some(), "`memory`"),
        (limit != Limit::None, "`limit`", memory.is_some(), "`memory`"),
        (
            cores.is_some(),
            "`cores`",
            limit == Limit::Hami && cores <= Some(100),
            "`limit: hami`, and to be at most 100",
        ),
        (wait_for_daemon, "`wait-for-daemon`", limit == Limit::Vcuda, "`limit: vcuda`"),
        (
            limit == Limit::Split,
            "`limit: split`",
            memory.is_some_and(|unit| unit.0 % 1024 == 0),
            "a unit of whole GiB",
        ),
        (
            limit == Limit::Vcuda,
            "`limit: vcuda`",
            rule.assigned_by.is_some(),
            "`assigned-by`, to know the pod",
        ),
        (
            limit == Limit::Gemini,
            "`limit: gemini`",
            rule.assigned_by.as_deref() == Some("linkmap"),
            "`assigned-by: linkmap`",
        ),
    ];
    for (is_set, key, is_met, need) in needs {
        ensure!(!is_set || is_met, "share: {key} needs {need}");
    }
    Ok(())
}
