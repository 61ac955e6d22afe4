//! Describes a source to the code outside its folder.

use serde::Deserialize;

/// States a source's name and what it supports. No field has a default, so none can be forgotten.
#[derive(Debug, PartialEq, Eq)]
pub struct SourceInfo {
    /// Names the source in configs, flags, labels and metrics.
    pub name: &'static str,
    /// Is true if it needs no key, not even `name`, as a vendor's source does.
    /// The sidecar's `--source` and `verify` then take it.
    pub works_without_keys: bool,
    /// Is true if the plugin serves it when there is no config.
    pub is_default: bool,
    /// Is true if its devices are cards, to which `model` and the labels of free cards apply.
    pub has_cards: bool,
    /// Is true if it takes `unit: tile`.
    pub has_tiles: bool,
    /// Is true if it takes `share.sriov`.
    pub has_sriov: bool,
    /// The default of `partitions`, if it takes that key.
    pub partitions: Option<PartitionStrategy>,
    /// Lists the values of `share.limit` that work with its devices, beside `none`.
    pub limits: &'static [LimitName],
    /// Says how a container is told the order of its cards, if the source takes the key `order`.
    pub order: Option<OrderVariables>,
}

/// Names the variables by which a vendor's library numbers a container's cards.
#[derive(Debug, PartialEq, Eq)]
pub struct OrderVariables {
    /// Names the one that lists the library's indices of the cards. It also hides any card that it does not list.
    pub list: &'static str,
    /// Lists others with their values, which make those indices predictable.
    pub fixed: &'static [(&'static str, &'static str)],
}

/// Says how a rule offers a card that is set up for partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PartitionStrategy {
    /// It leaves the card out.
    Skip,
    /// It offers the partitions as if they were cards.
    Single,
    /// It offers each size of partition as a resource of its own.
    Mixed,
}

/// Lists the values of `share.limit`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LimitName {
    #[default]
    None,
    Hami,
    Split,
    Vcuda,
    Gemini,
}
