//! Re-exports what nearly every source uses.

pub use anyhow::Result;

pub use crate::{
    config::{CardNames, CommonSettings, Keys},
    history::{Histories, History},
    host::{Host, PathWatch, list_directory, list_numbered, read_topology},
    model::{
        Access, CardId, ContainerEdits, Conventions, Device, DeviceInfo, LimitName, Link, LinkmapVariable,
        NamedBy, NoVariable, Part, PartKind, PartitionStrategy, Resource, ResourceKind, Selection,
        SourceInfo,
    },
    source::scan::{Scan, Scanner, Source},
};
