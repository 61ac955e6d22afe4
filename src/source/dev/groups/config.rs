//! Reads `groups` in generic-device-plugin's format. As there, the case of a key plays no part.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::glob::Glob;
use crate::model::Access;

const MAX_GROUPS: usize = 1024;
const MAX_MEMBERS: usize = 256;

/// Says how a container is given a USB device's node.
pub static USB_NODE: PathSpec = PathSpec {
    path: Glob::NONE,
    mount_path: String::new(),
    kind: PathKind::Device(Cow::Borrowed("rw")),
    limit: 1,
    is_optional: false,
};

/// Describes devices that `count` containers may use at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub count: u32,
    pub members: Members,
}

/// Says what a group's devices are made of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Members {
    /// Each device has one match of each path.
    Paths(Vec<PathSpec>),
    /// All matches make one device.
    Usb(Vec<UsbSpec>),
}

/// Describes one path of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathSpec {
    pub path: Glob,
    /// The path in the container, or its directory if it ends in a slash. If empty, that is the host's.
    pub mount_path: String,
    pub kind: PathKind,
    /// Says how many of the group's devices may have one match.
    pub limit: u32,
    pub is_optional: bool,
}

/// Says whether a path is a device node with these permissions, or is mounted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathKind {
    Device(Cow<'static, str>),
    Mount(Access),
}

/// Describes the USB devices to look for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsbSpec {
    pub vendor: u16,
    pub product: u16,
    pub serial: Option<String>,
    /// Is true if YAML read an id as a number, which the user may have meant as hex.
    pub has_number: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping with `paths` or `usb`")]
struct GroupKeys {
    count: Option<Value>,
    paths: Option<Vec<Value>>,
    usb: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping with `path`")]
struct PathKeys {
    path: String,
    mountpath: Option<String>,
    r#type: Option<String>,
    permissions: Option<String>,
    readonly: Option<bool>,
    limit: Option<Value>,
    optional: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping with `vendor` and `product`")]
struct UsbKeys {
    #[serde(default)]
    vendor: Value,
    #[serde(default)]
    product: Value,
    serial: Option<Value>,
}

/// Reads the groups, and adds a message for each key that it does not know to `unknown`.
pub fn read(groups: &[Value], unknown: &mut Vec<String>) -> Result<Vec<Group>> {
    each("groups", groups, MAX_GROUPS, unknown, |GroupKeys { count, paths, usb }, unknown| {
        let members = match (paths.unwrap_or_default(), usb.unwrap_or_default()) {
            (paths, usb) if usb.is_empty() => {
                Members::Paths(each("paths", &paths, MAX_MEMBERS, unknown, |keys, _| path(keys))?)
            }
            (paths, usb) if paths.is_empty() => {
                Members::Usb(each("usb", &usb, MAX_MEMBERS, unknown, |keys, _| usb_device(keys))?)
            }
            _ => bail!("a group may have `paths` or `usb`, but not both"),
        };
        Ok(Group { count: read_count("count", count)?, members })
    })
}

/// Reads the keys of each item of the list `name`, and puts the item's place before all that is said of it.
fn each<K: DeserializeOwned, T>(
    name: &str,
    items: &[Value],
    limit: usize,
    unknown: &mut Vec<String>,
    read: impl Fn(K, &mut Vec<String>) -> Result<T>,
) -> Result<Vec<T>> {
    ensure!(items.len() <= limit, "`{name}` is over the limit of {limit} entries");
    let one = |(index, item)| {
        let mut unknown_here = Vec::new();
        let item = keys_of(item, &mut unknown_here).and_then(|keys| read(keys, &mut unknown_here));
        unknown.extend(unknown_here.iter().map(|message| format!("{name}[{index}]: {message}")));
        item.with_context(|| format!("{name}[{index}]"))
    };
    items.iter().enumerate().map(one).try_collect()
}

/// Reads a mapping with its keys in lower case.
pub fn keys_of<K: DeserializeOwned>(value: &Value, unknown: &mut Vec<String>) -> Result<K> {
    let kind = if value.is_array() { "a list" } else { "a single value" };
    let keys = value.as_object().with_context(|| format!("expected keys with values, and not {kind}"))?;
    let lower: serde_json::Map<_, _> =
        keys.iter().map(|(key, value)| (key.to_lowercase(), value.clone())).collect();
    ensure!(lower.len() == keys.len(), "two of its keys differ only in their case");
    Ok(serde_ignored::deserialize(Value::Object(lower), |key| {
        unknown.push(format!("unknown key {:?}", key.to_string()))
    })?)
}

/// Reads a count, of which 0 and none at all mean 1.
fn read_count(key: &str, value: Option<Value>) -> Result<u32> {
    let Some(value) = value else { return Ok(1) };
    let count = whole_number(&value).or_else(|| value.as_str()?.trim().parse().ok());
    Ok(count.with_context(|| format!("`{key}` must be a whole number, and not {value}"))?.max(1))
}

/// Returns a number without a fraction. YAML reads `1e3` and `0403` as floats.
fn whole_number(value: &Value) -> Option<u32> {
    let number = value.as_f64()?;
    Some(number as u32).filter(|&whole| f64::from(whole) == number)
}

fn path(keys: PathKeys) -> Result<PathSpec> {
    let mount_path = keys.mountpath.unwrap_or_default().trim().to_owned();
    ensure!(
        mount_path.is_empty() || mount_path.starts_with('/') && !mount_path.contains(char::is_control),
        "`mountPath` must be an absolute path, and not {mount_path:?}"
    );
    let permissions =
        keys.permissions.filter(|letters| !letters.is_empty()).unwrap_or("mrw".into()).to_lowercase();

    let kind = match keys.r#type.unwrap_or_default().to_lowercase().as_str() {
        "" | "device" => {
            ensure!(
                permissions.chars().all(|letter| "rwm".contains(letter)) && permissions.chars().all_unique(),
                "`permissions` may have the letters r, w and m, and not {permissions:?}"
            );
            PathKind::Device(permissions.into())
        }
        "mount" if keys.readonly == Some(true) => PathKind::Mount(Access::ReadOnly),
        "mount" => PathKind::Mount(Access::ReadWrite),
        other => bail!("`type` must be Device or Mount, and not {other:?}"),
    };
    let limit = read_count("limit", keys.limit)?;
    let is_optional = keys.optional == Some(true);
    Ok(PathSpec { path: Glob::new(keys.path.trim())?, mount_path, kind, limit, is_optional })
}

fn usb_device(UsbKeys { vendor, product, serial }: UsbKeys) -> Result<UsbSpec> {
    let id = |key: &str, value: &Value| {
        let id = match value.as_str().map(|text| text.trim().to_lowercase()) {
            Some(text) => u16::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16).ok(),
            None if value.is_null() => Some(0),
            None => whole_number(value).and_then(|number| number.try_into().ok()),
        };
        id.with_context(|| {
            format!("`{key}` must be four hex digits in quotes, such as \"1a86\", and not {value}")
        })
    };
    let serial = serial
        .map(|serial| serial.as_str().map(String::from).context("`serial` must be in quotes"))
        .transpose()?;
    Ok(UsbSpec {
        vendor: id("vendor", &vendor)?,
        product: id("product", &product)?,
        serial: serial.filter(|serial| !serial.is_empty()),
        has_number: vendor.is_number() || product.is_number(),
    })
}
