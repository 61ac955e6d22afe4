//! Re-exports what nearly every source uses.

pub use anyhow::Result;

pub use crate::{
    card_filter::CardNames,
    device::{CardId, Device, Part, PartKind},
    edits::{Access, ContainerEdits},
    history::History,
    host::{Host, list_directory, list_numbered},
    path_watch::PathWatch,
    resource::{Conventions, LinkmapVariable, NoVariable, Resource, ResourceKind, Selection},
    scan::{Scan, Scanner, Source},
    settings::{CommonSettings, Keys, LimitName, PartitionStrategy, SourceInfo},
    topology::{DeviceInfo, Link},
};
