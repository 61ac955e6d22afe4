//! Models how a resource's devices are handed out.

use std::num::NonZeroU32;

use anyhow::{Context, Error, ensure};
use serde::{Deserialize, Serialize};

use super::quantity;

/// Says how a resource's devices are handed out. The default gives whole devices by the plugin's own pick.
///
/// The fields are private because some limits need `assigned_by`, and DRA takes only some settings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllocationSettings {
    pub(crate) api: AllocationApi,
    pub(crate) sharing: Sharing,
    pub(crate) requires_links: bool,
    pub(crate) orders_by_links: bool,
    pub(crate) assigned_by: Option<String>,
    pub(crate) numa_hints: Option<bool>,
    pub(crate) refuses_several_units: bool,
}

/// Names the API through which Kubernetes is offered a resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum AllocationApi {
    #[default]
    DevicePlugin,
    Dra,
    /// Another device plugin offers it.
    None,
}

/// Says what one unit of a resource is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SharePolicy {
    Spread,
    Pack,
}

/// The settings of `share.memory`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemorySharing {
    pub unit: Mib,
    /// States the size of a whole card, in place of what its source reports.
    pub card_memory: Option<Mib>,
    pub limit: Option<Limit>,
    pub policy: SharePolicy,
}

/// Names the runtime on the node that holds a container to its memory share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// Says from which cards a request's units come. Whole cards are `Spread` with one unit each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// Takes distinct cards, the least used first, and among those the best linked.
    #[default]
    Spread,
    /// Takes as few cards as possible.
    Pack,
    /// Takes the fullest single card that has room.
    FullestCard,
    /// Takes the single card with the most room.
    EmptiestCard,
}

impl Policy {
    /// Says whether all units must come from one card, as those of a memory share do.
    pub fn is_one_card(self) -> bool {
        matches!(self, Self::FullestCard | Self::EmptiestCard)
    }
}

impl AllocationSettings {
    /// Lets `count` containers use each device at once, for a source whose own keys say so. It does not go with DRA.
    pub fn share_by_replicas(&mut self, count: NonZeroU32, policy: SharePolicy) {
        self.sharing = Sharing::Replicas { count, policy };
    }

    /// Says whether the devices are offered through Dynamic Resource Allocation, and not the device plugin API.
    pub fn is_dra(&self) -> bool {
        self.api == AllocationApi::Dra
    }

    /// Says whether another device plugin hands out the devices, so that linkmap only follows who holds them.
    pub fn is_followed(&self) -> bool {
        self.api == AllocationApi::None
    }

    pub fn sharing(&self) -> Sharing {
        self.sharing
    }

    /// Says whether a set of devices that links do not connect is refused.
    pub fn requires_links(&self) -> bool {
        self.requires_links
    }

    /// Says whether a container's cards are numbered so that neighbours are the widest pairs.
    pub fn orders_by_links(&self) -> bool {
        self.orders_by_links
    }

    /// Says whether a container that asks for more than one unit is refused.
    pub fn refuses_several_units(&self) -> bool {
        self.refuses_several_units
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

/// A size in MiB, above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Mib(u64);

impl Mib {
    pub fn get(self) -> u64 {
        self.0
    }
}

impl TryFrom<String> for Mib {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let problem = || format!("size {text:?} is not a whole number of MiB; write it as 256Mi or 1Gi");
        let bytes = quantity::parse(&text).with_context(problem)?;
        ensure!(bytes > 0 && bytes % (1 << 20) == 0, problem());
        Ok(Self(bytes >> 20))
    }
}
