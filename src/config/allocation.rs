//! Reads how a resource's devices are handed out: the keys `api`, `share`, `links`, `order`, `assigned-by`
//! and `numa-hints`.

use std::num::NonZeroU32;

use serde::Deserialize;

use super::keys::Keys;
use crate::{
    labels,
    model::{
        AllocationApi, AllocationSettings, Limit, LimitName, MemorySharing, Mib, SharePolicy, Sharing,
        SourceInfo,
    },
};

/// Each id takes at least 16 bytes of the kubelet's 4 MiB, so more would not fit even for one device.
pub const MAX_REPLICAS: u32 = 1 << 18;

#[derive(Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LinksKey {
    #[default]
    Prefer,
    Require,
}

#[derive(PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum OrderKey {
    Pci,
    Links,
}

pub(super) fn read(keys: &mut Keys, source: &SourceInfo) -> AllocationSettings {
    let requires_links = keys.or_default::<LinksKey>("links") == LinksKey::Require;
    let assigned_by: Option<String> = keys.optional("assigned-by");
    let is_prefix = assigned_by.as_deref().is_none_or(labels::is_domain);
    keys.check(is_prefix, "assigned-by", "`assigned-by` must be an annotation prefix, such as linkmap");
    let api = keys.optional("api").unwrap_or_default();
    let sharing = read_sharing(keys, source, api, assigned_by.as_deref());
    let orders_by_links = source.order.is_some() && keys.optional("order") == Some(OrderKey::Links);
    let message =
        "`order: links` does not go with `share.memory`, whose variables list the cards in PCI order";
    keys.check(!orders_by_links || !matches!(sharing, Sharing::Memory(_)), "order", message);
    let numa_hints = keys.optional("numa-hints");
    let settings = AllocationSettings {
        api,
        sharing,
        requires_links,
        orders_by_links,
        assigned_by,
        numa_hints,
        refuses_several_units: false,
    };
    if settings.is_dra() {
        refuse_device_plugin_keys(&settings, keys);
    } else if settings.is_followed() {
        refuse_keys_that_act(&settings, keys);
    }
    settings
}

/// Records an error for each setting that would change what a pod gets, or the hardware.
fn refuse_keys_that_act(settings: &AllocationSettings, keys: &mut Keys) {
    for (is_set, key) in [
        (settings.requires_links, "links"),
        (settings.orders_by_links, "order"),
        (settings.assigned_by.is_some(), "assigned-by"),
        (settings.numa_hints.is_some(), "numa-hints"),
        (settings.functions().is_some(), "share.sriov"),
        (settings.limit().is_some(), "share.limit"),
    ] {
        keys.check(
            !is_set,
            key,
            &format!("this `{key}` does not go with `api: none`, which hands out nothing"),
        );
    }
}

/// Records an error for each setting that only the device plugin API has, and names what DRA has in its place.
fn refuse_device_plugin_keys(settings: &AllocationSettings, keys: &mut Keys) {
    let mut refuse = |is_set: bool, key, what: &str, alternative: &str| {
        keys.check(!is_set, key, &format!("`{what}` does not go with `api: dra`; {alternative}"))
    };
    refuse(
        settings.requires_links,
        "links",
        "links: require",
        "a claim asks for four linked cards with `count: 4` and `matchAttribute: linkmap/group4`",
    );
    refuse(
        settings.assigned_by.is_some(),
        "assigned-by",
        "assigned-by",
        "the stock scheduler chooses the cards of a claim. For another scheduler, use `api: device-plugin`",
    );
    refuse(
        settings.numa_hints.is_some(),
        "numa-hints",
        "numa-hints",
        "a claim aligns devices with `matchAttribute: resource.kubernetes.io/numaNode`",
    );
    refuse(
        matches!(settings.sharing, Sharing::Replicas { .. }),
        "share.replicas",
        "replicas",
        "let several pods name one ResourceClaim, or use `share: {memory: ...}`",
    );
    if let Some(limit @ (Limit::Split | Limit::Vcuda { .. } | Limit::Gemini)) = settings.limit() {
        let what = format!("limit: {}", limit.name());
        refuse(true, "share.limit", &what, "use `limit: none`, `limit: hami` or `api: device-plugin`");
    }
}

fn read_sharing(
    keys: &mut Keys,
    source: &SourceInfo,
    api: AllocationApi,
    assigned_by: Option<&str>,
) -> Sharing {
    let ways = ["share.replicas", "share.sriov", "share.memory"].map(|key| keys.has(key));
    let chosen = ways.iter().filter(|&&way| way).count();
    keys.check(chosen <= 1, "share", "choose one of `replicas`, `sriov` and `memory`");
    let [_, has_sriov, has_memory] = ways;

    let replicas = read_count(keys, "share.replicas");
    let message =
        format!("over {MAX_REPLICAS} replicas would be over the kubelet's limit of 4 MiB on any node");
    keys.check(replicas.is_none_or(|count| count.get() <= MAX_REPLICAS), "share.replicas", &message);
    let functions = source.has_sriov.then(|| read_count(keys, "share.sriov")).flatten();
    let policy: Option<_> = keys.dependent("share.policy", chosen > 0, "`replicas`, `sriov` or `memory`");
    let policy = policy.unwrap_or(if has_memory { SharePolicy::Pack } else { SharePolicy::Spread });
    let recreate = keys.dependent("share.recreate-vfs", has_sriov, "`sriov`");
    let unit = keys.optional("share.memory");
    let card_memory = keys.dependent("share.card-memory", has_memory, "`memory`");
    let limit = read_limit(keys, source, api, unit, assigned_by);
    match (replicas, functions, unit) {
        (Some(count), ..) => Sharing::Replicas { count, policy },
        (_, Some(count), _) => Sharing::Sriov { count, recreate, policy },
        (.., Some(unit)) => Sharing::Memory(MemorySharing { unit, card_memory, limit, policy }),
        (None, None, None) => Sharing::Whole,
    }
}

fn read_count(keys: &mut Keys, key: &'static str) -> Option<NonZeroU32> {
    let count = NonZeroU32::new(keys.optional(key)?);
    keys.check(count.is_some(), key, "a count needs to be at least 1");
    count
}

fn read_limit(
    keys: &mut Keys,
    source: &SourceInfo,
    api: AllocationApi,
    unit: Option<Mib>,
    assigned_by: Option<&str>,
) -> Option<Limit> {
    let name = keys.dependent("share.limit", keys.has("share.memory"), "`memory`");
    let cores: Option<u32> = keys.dependent("share.cores", name == LimitName::Hami, "`limit: hami`");
    keys.check(cores <= Some(100), "share.cores", "`cores` needs to be at most 100");
    let wait_for_daemon = keys.dependent("share.wait-for-daemon", name == LimitName::Vcuda, "`limit: vcuda`");

    let mut check = |holds, message: &str| keys.check(holds, "share.limit", message);
    // DRA takes neither these limits nor `assigned-by`, so asking for that would mislead.
    let is_dra = api == AllocationApi::Dra;
    let limit = match name {
        LimitName::None => return None,
        LimitName::Hami => Limit::Hami { cores: cores.unwrap_or(0) },
        LimitName::Split => {
            check(unit.is_none_or(|unit| unit.get() % 1024 == 0), "`limit: split` needs a unit of whole GiB");
            Limit::Split
        }
        LimitName::Vcuda => {
            check(is_dra || assigned_by.is_some(), "`limit: vcuda` needs `assigned-by`, to know the pod");
            Limit::Vcuda { wait_for_daemon, replaces_kube_gpu: assigned_by == Some("doslab.io") }
        }
        LimitName::Gemini => {
            check(is_dra || assigned_by == Some("linkmap"), "`limit: gemini` needs `assigned-by: linkmap`");
            Limit::Gemini
        }
    };
    check(
        source.limits.contains(&name),
        &format!("`limit: {}` does not apply to the source {}", limit.name(), source.name),
    );
    Some(limit)
}
