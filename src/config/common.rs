//! Reads the keys that mean the same for every source.

use serde::Deserialize;

use super::{allocation, card_filter::CardFilter, keys::Keys, pattern::Pattern, values::ResourceName};
use crate::model::{
    AllocationSettings, Conventions, NamedBy, PartitionStrategy, Resource, ResourceKind, SourceInfo,
};

/// An attribute of a ResourceSlice has at most this many bytes.
const MAX_DRA_NAME: usize = 64;

/// Says which of a source's devices a rule offers, under which name, and how they are handed out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommonSettings {
    pub source: &'static SourceInfo,
    pub name: Option<ResourceName>,
    pub model: Option<Pattern>,
    pub cards: CardFilter,
    /// Is true if each tile is offered as a device, in place of its card.
    pub by_tile: bool,
    pub partitions: PartitionStrategy,
    /// Is true if a card goes with its nearest RDMA devices: containers get them, and their faults are its own.
    pub rdma: bool,
    pub allocation: AllocationSettings,
}

#[derive(PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum UnitKey {
    Card,
    Tile,
}

impl CommonSettings {
    /// Offers all of the source's cards, whole and under their default names.
    pub fn new(source: &'static SourceInfo) -> Self {
        Self {
            source,
            name: None,
            model: None,
            cards: CardFilter::default(),
            by_tile: false,
            partitions: source.partitions.unwrap_or(PartitionStrategy::Skip),
            rdma: false,
            allocation: AllocationSettings::default(),
        }
    }

    /// Reads the keys. The result is of use only if `keys` has recorded no error.
    pub fn read(keys: &mut Keys, source: &'static SourceInfo) -> Self {
        let name: Option<ResourceName> = keys.optional("name");
        if !source.works_without_keys && !keys.has("name") {
            keys.refuse("source", format!("the source {} needs a `name`", source.name));
        }
        let model = source.has_cards.then(|| keys.pattern("model")).flatten();
        let cards = CardFilter::read(keys);

        let by_tile = keys.optional("unit") == Some(UnitKey::Tile);
        if by_tile {
            if !source.has_tiles {
                keys.refuse("unit", format!("`unit` does not apply to the source {}", source.name));
            }
            keys.check(keys.has("name"), "unit", "`unit: tile` needs a `name`");
            keys.check(!keys.has("share.sriov"), "share.sriov", "`sriov` needs whole cards, not tiles");
        }
        let partitions = source.partitions.map(|default| keys.optional("partitions").unwrap_or(default));
        let partitions = partitions.unwrap_or(PartitionStrategy::Skip);
        let rdma = source.has_cards && keys.optional("rdma") == Some(true);
        let allocation = allocation::read(keys, source);
        if partitions != PartitionStrategy::Skip && allocation.limit().is_some() && !source.limits.is_empty()
        {
            keys.refuse("share.limit", "`limit` needs whole cards, and so `partitions: skip`".into());
        }
        let is_too_long = name.as_ref().is_some_and(|name| name.as_str().len() > MAX_DRA_NAME);
        let message = format!("with `api: dra`, a resource's name may have {MAX_DRA_NAME} bytes");
        keys.check(!allocation.is_dra() || !is_too_long, "name", &message);
        Self { source, name, model, cards, by_tile, partitions, rdma, allocation }
    }

    /// Makes a resource with no devices yet, which is handed out as the rule says.
    pub fn resource(&self, name: String, conventions: &'static dyn Conventions) -> Resource {
        let is_mixed = self.partitions == PartitionStrategy::Mixed;
        Resource {
            name,
            named_by: if is_mixed { NamedBy::Partitioning } else { NamedBy::Rule },
            source: self.source,
            allocation: self.allocation.clone(),
            kind: ResourceKind::Exclusive,
            devices: Vec::new(),
            links: Vec::new(),
            widest_links: None,
            common_edits: Default::default(),
            rdma: Vec::new(),
            conventions,
        }
    }

    /// Returns the rule's `name`, or else the vendor's. Memory has its own, since its units are not cards.
    pub fn resource_name(&self, for_cards: &str, for_memory: &str) -> String {
        let default = if self.allocation.memory().is_some() { for_memory } else { for_cards };
        self.name.as_ref().map_or(default, ResourceName::as_str).to_owned()
    }
}
