//! Reads how a resource's devices are handed out: the keys `api`, `share`, `links`, `assigned-by` and `numa-hints`.

use std::num::NonZeroU32;

use serde::Deserialize;

use super::{
    keys::Keys,
    source_info::{LimitName, SourceInfo},
    values::Mib,
};
use crate::{labels, share::Policy};

/// Says how a resource's devices are handed out. The default gives whole devices by the plugin's own pick.
///
/// The fields are private because some limits need `assigned_by`, and DRA takes only some settings.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AllocationSettings {
    api: AllocationApi,
    sharing: Sharing,
    requires_links: bool,
    assigned_by: Option<String>,
    numa_hints: Option<bool>,
}

/// Names the API through which Kubernetes is offered a resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum AllocationApi {
    #[default]
    DevicePlugin,
    Dra,
}

/// Says what one unit of a resource is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Sharing {
    /// A unit is a device.
    #[default]
    Whole,
    /// A unit is access to a device that `count` containers may use at once.
    Replicas { count: NonZeroU32, policy: SharePolicy },
    /// A unit is one of a card's virtual functions. `recreate` allows changing their number.
    Sriov { count: NonZeroU32, recreate: bool, policy: SharePolicy },
    /// A unit is a fixed amount of a device's memory.
    Memory(MemorySharing),
}

/// Says whether units are spread over the cards, or fill as few as possible.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SharePolicy {
    Spread,
    Pack,
}

/// Holds the settings of `share.memory`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemorySharing {
    pub unit: Mib,
    /// States the size of a whole card, for those whose source does not know it.
    pub card_memory: Option<Mib>,
    pub limit: Option<Limit>,
    pub policy: SharePolicy,
}

/// Names the runtime on the node that holds a container to its memory share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// HAMi-core also limits compute to `cores` percent, unless that is 0.
    Hami {
        cores: u32,
    },
    Split,
    /// With `assigned-by: doslab.io`, linkmap `replaces_kube_gpu`, whose scheduler needs its own names.
    Vcuda {
        wait_for_daemon: bool,
        replaces_kube_gpu: bool,
    },
    Gemini,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LinksKey {
    #[default]
    Prefer,
    Require,
}

impl AllocationSettings {
    /// Lets `count` containers use each device at once, for a source whose own keys say so. It does not go with DRA.
    pub fn share_by_replicas(&mut self, count: NonZeroU32) {
        self.sharing = Sharing::Replicas { count, policy: SharePolicy::Spread };
    }

    pub(super) fn read(keys: &mut Keys, source: &SourceInfo) -> Self {
        let requires_links = keys.or_default::<LinksKey>("links") == LinksKey::Require;
        let assigned_by: Option<String> = keys.optional("assigned-by");
        let is_prefix = assigned_by.as_deref().is_none_or(labels::is_domain);
        keys.check(is_prefix, "assigned-by", "`assigned-by` must be an annotation prefix, such as linkmap");
        let api = keys.optional("api").unwrap_or_default();
        let sharing = read_sharing(keys, source, api, assigned_by.as_deref());
        let settings =
            Self { api, sharing, requires_links, assigned_by, numa_hints: keys.optional("numa-hints") };
        if settings.is_dra() {
            settings.refuse_device_plugin_keys(keys);
        }
        settings
    }

    /// Records an error for each setting that only the device plugin API has, and names what DRA has in its place.
    fn refuse_device_plugin_keys(&self, keys: &mut Keys) {
        let mut refuse = |is_set: bool, key, what: &str, alternative: &str| {
            keys.check(!is_set, key, &format!("`{what}` does not go with `api: dra`; {alternative}"))
        };
        refuse(
            self.requires_links,
            "links",
            "links: require",
            "a claim asks for four linked cards with `count: 4` and `matchAttribute: linkmap/group4`",
        );
        refuse(
            self.assigned_by.is_some(),
            "assigned-by",
            "assigned-by",
            "the stock scheduler chooses the cards of a claim. For another scheduler, use `api: device-plugin`",
        );
        refuse(
            self.numa_hints.is_some(),
            "numa-hints",
            "numa-hints",
            "a claim aligns devices with `matchAttribute: resource.kubernetes.io/numaNode`",
        );
        refuse(
            matches!(self.sharing, Sharing::Replicas { .. }),
            "share.replicas",
            "replicas",
            "let several pods name one ResourceClaim, or use `share: {memory: ...}`",
        );
        if let Some(limit @ (Limit::Split | Limit::Vcuda { .. } | Limit::Gemini)) = self.limit() {
            let what = format!("limit: {}", limit.name());
            refuse(true, "share.limit", &what, "use `limit: none`, `limit: hami` or `api: device-plugin`");
        }
    }

    /// Says whether the devices are offered through Dynamic Resource Allocation, and not the device plugin API.
    pub fn is_dra(&self) -> bool {
        self.api == AllocationApi::Dra
    }

    pub fn sharing(&self) -> Sharing {
        self.sharing
    }

    /// Says whether a set of devices that links do not connect is refused.
    pub fn requires_links(&self) -> bool {
        self.requires_links
    }

    /// Returns the annotation prefix of the scheduler whose choice of cards is followed.
    pub fn assigned_by(&self) -> Option<&str> {
        self.assigned_by.as_deref()
    }

    /// Says whether the kubelet is told each device's NUMA node.
    ///
    /// Its Topology Manager then offers only the units of one node, which can hide the card that a scheduler
    /// chose. A memory share cannot span the others, so its pod would fail.
    pub fn sends_numa_hints(&self) -> bool {
        self.numa_hints.unwrap_or(self.memory().is_none() || self.assigned_by.is_none())
    }

    pub fn memory(&self) -> Option<MemorySharing> {
        if let Sharing::Memory(memory) = self.sharing { Some(memory) } else { None }
    }

    pub fn limit(&self) -> Option<Limit> {
        self.memory()?.limit
    }

    pub fn replaces_kube_gpu(&self) -> bool {
        matches!(self.limit(), Some(Limit::Vcuda { replaces_kube_gpu: true, .. }))
    }

    /// Returns the number of virtual functions that each card should have, under `share.sriov`.
    pub fn functions(&self) -> Option<u32> {
        if let Sharing::Sriov { count, .. } = self.sharing { Some(count.get()) } else { None }
    }

    pub fn policy(&self) -> Policy {
        match self.sharing {
            Sharing::Memory(MemorySharing { policy: SharePolicy::Pack, .. }) => Policy::FullestCard,
            Sharing::Memory(_) => Policy::EmptiestCard,
            Sharing::Replicas { policy: SharePolicy::Pack, .. }
            | Sharing::Sriov { policy: SharePolicy::Pack, .. } => Policy::Pack,
            Sharing::Whole | Sharing::Replicas { .. } | Sharing::Sriov { .. } => Policy::Spread,
        }
    }
}

impl Limit {
    /// Returns its name in the config.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hami { .. } => "hami",
            Self::Split => "split",
            Self::Vcuda { .. } => "vcuda",
            Self::Gemini => "gemini",
        }
    }
}

fn read_sharing(
    keys: &mut Keys,
    source: &SourceInfo,
    api: AllocationApi,
    assigned_by: Option<&str>,
) -> Sharing {
    let ways = ["share.replicas", "share.sriov", "share.memory"].map(|key| keys.has(key));
    keys.check(
        ways.iter().filter(|&&way| way).count() <= 1,
        "share",
        "choose one of `replicas`, `sriov` and `memory`",
    );
    let [has_replicas, has_sriov, has_memory] = ways;

    let replicas = read_count(keys, "share.replicas");
    let functions = source.has_sriov.then(|| read_count(keys, "share.sriov")).flatten();
    let policy: Option<_> = keys.dependent(
        "share.policy",
        has_replicas || has_sriov || has_memory,
        "`replicas`, `sriov` or `memory`",
    );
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
