//! Reads the config file of NVIDIA's device plugin, with the meaning that version 0.20 gives it.

mod section;

use std::{collections::BTreeMap, num::NonZeroU32};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde_json::Value;

use self::section::{Section, text_of};
use super::Settings;
use crate::{
    config::{MAX_REPLICAS, ResourceName},
    model::SharePolicy,
    source::{Rule, SourceSettings, prelude::*},
};

const DOMAIN: &str = "nvidia.com/";
const GPU: &str = "nvidia.com/gpu";
const MAX_RESOURCES: usize = 256;
/// Maps each switch to the variable that has NVIDIA's runtime add more devices to a container.
const VARIABLES: [(&str, &str); 3] =
    [("gdrcopyEnabled", "NVIDIA_GDRCOPY"), ("gdsEnabled", "NVIDIA_GDS"), ("mofedEnabled", "NVIDIA_MOFED")];

/// What that file can say, and a rule cannot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Extras {
    /// Maps the usual name of each time-sliced resource to its replicas.
    replicas: BTreeMap<String, NonZeroU32>,
    renames_shared: bool,
    refuses_several_replicas: bool,
    packs_replicas: bool,
    variables: Vec<&'static str>,
    pub requires_imex: bool,
    pub warnings: Vec<String>,
}

impl Extras {
    /// Shares, renames and completes a resource as the file says.
    pub fn apply(&self, resource: &mut Resource) {
        self.variables.iter().for_each(|name| resource.common_edits.set_env(name, "enabled"));
        let Some(&count) = self.replicas.get(&resource.name) else { return };
        let policy = if self.packs_replicas { SharePolicy::Pack } else { SharePolicy::Spread };
        resource.allocation.share_by_replicas(count, policy);
        resource.allocation.refuses_several_units = self.refuses_several_replicas;
        if self.renames_shared {
            resource.name += ".shared";
        }
    }
}

/// Says whether a config is meant to be that of NVIDIA's plugin, valid or not. One that has rules is not.
pub fn is_nvidias(document: &Value) -> bool {
    let mut keys = document.as_object().into_iter().flatten().map(|(key, value)| (key.to_lowercase(), value));
    let has_rules = document["resources"].is_array()
        || document["resources"].get("source").or(document.get("sources")).is_some();
    !has_rules
        && keys.any(|(key, value)| match key.as_str() {
            "resources" => value.get("gpus").or(value.get("mig")).is_some(),
            key => ["version", "flags", "sharing", "imex"].contains(&key),
        })
}

/// Returns the rule that the file stands for. It fails on a setting that linkmap cannot honour.
pub fn read(document: Value) -> Result<Rule> {
    let mut extras = Extras::default();
    let mut file = Section::new(String::new(), document)?;
    let version = file.text("version")?.unwrap_or_default();
    ensure!(["", "v1"].contains(&version.as_str()), "in the config of NVIDIA's plugin, `version` must be v1");

    let mut flags = file.section("flags")?;
    let partitions = match flags.choice("migStrategy", &["none", "single", "mixed"])? {
        "none" => "skip",
        strategy => strategy,
    };
    let (has_variable, has_cdi) = read_flags(flags, &mut extras)?;
    read_sharing(file.section("sharing")?, partitions == "mixed", &mut extras)?;
    let has_imex = read_imex(file.section("imex")?, &mut extras)?;
    // NVIDIA's plugin parses this section, and then ignores it.
    file.section("resources")?.finish(&mut extras.warnings);
    // This key is linkmap's own. NVIDIA's plugin has no such check, and ignores the key.
    let checks_fabric = file.choice("fabric-check", &["true", "false"])? == "true";
    file.finish(&mut extras.warnings);

    let mut keys = Keys::from([
        ("partitions", partitions.into()),
        ("cdi", has_cdi.into()),
        ("cdi-kind", (!has_variable).then_some(GPU).into()),
        ("imex", has_imex.into()),
        ("fabric-check", checks_fabric.into()),
    ]);
    let common = CommonSettings::read(&mut keys, &Settings::INFO);
    let settings = Settings::read(&mut keys, &common).with_context(|| keys.errors.join("; "))?;
    Ok(Rule { common, source: SourceSettings::Nvidia(Settings { extras, ..settings }) })
}

/// Says whether a container gets its cards in NVIDIA_VISIBLE_DEVICES, and whether it gets their CDI names.
fn read_flags(mut flags: Section, extras: &mut Extras) -> Result<(bool, bool)> {
    let discovery = flags.choice("deviceDiscoveryStrategy", &["auto", "nvml", "tegra"])?;
    ensure!(
        discovery != "tegra",
        "{}: linkmap cannot do tegra, and needs NVML",
        flags.name("deviceDiscoveryStrategy")
    );

    let mut plugin = flags.section("plugin")?;
    let ids = plugin.choice("deviceIDStrategy", &["uuid", "index"])?;
    ensure!(ids == "uuid", "{}: linkmap cannot do index; use uuid", plugin.name("deviceIDStrategy"));
    extras.packs_replicas =
        plugin.choice("sharedDevicesAllocationPolicy", &["distributed", "packed"])? == "packed";
    let (has_variable, has_cdi) = read_list_strategy(&mut plugin, extras)?;

    let driver_root = flags.text("nvidiaDriverRoot")?.map(|root| (root, "nvidiaDriverRoot"));
    let dev_root =
        flags.text("nvidiaDevRoot")?.filter(|root| !root.is_empty()).map(|root| (root, "nvidiaDevRoot"));
    let elsewhere = dev_root.or(driver_root).filter(|(root, _)| !root.trim_matches('/').is_empty());
    if let (true, Some((_, key))) = (plugin.is_on("passDeviceSpecs")? && has_variable, elsewhere) {
        bail!(
            "{} with {}: linkmap passes only the device nodes in the host's /dev; remove one of the two",
            plugin.name("passDeviceSpecs"),
            flags.name(key)
        );
    }
    for (key, variable) in VARIABLES {
        if flags.is_on(key)? {
            ensure!(has_variable, "{}: linkmap can do this only with the strategy envvar", flags.name(key));
            extras.variables.push(variable);
        }
    }

    // These concern only the plugin's own start, its CDI spec, MPS, and GPU Feature Discovery.
    plugin.skip(&["cdiAnnotationPrefix", "nvidiaCTKPath", "containerDriverRoot"])?;
    flags.skip(&["failOnInitError", "mpsRoot", "useNodeFeatureAPI", "gfd"])?;
    [plugin, flags].into_iter().for_each(|section| section.finish(&mut extras.warnings));
    Ok((has_variable, has_cdi))
}

fn read_list_strategy(plugin: &mut Section, extras: &mut Extras) -> Result<(bool, bool)> {
    const KEY: &str = "deviceListStrategy";
    let strategies = match plugin.take(KEY)?.unwrap_or("envvar".into()) {
        Value::Array(values) => values.iter().map(text_of).collect_vec(),
        value => vec![text_of(&value)],
    };
    let name = plugin.name(KEY);
    ensure!(!strategies.is_empty(), "{name} lists no strategy");
    if let Some(other) =
        strategies.iter().find(|strategy| !["envvar", "cdi-cri"].contains(&strategy.as_str()))
    {
        bail!("{name}: linkmap cannot do {other:.80?}; use envvar, cdi-cri or both");
    }
    let [has_variable, has_cdi] =
        ["envvar", "cdi-cri"].map(|name| strategies.iter().any(|other| other == name));
    if has_cdi {
        extras.warnings.push(format!(
            "{name}: linkmap writes no CDI spec for cdi-cri, so each node needs the toolkit's, of the kind {GPU}"
        ));
    }
    Ok((has_variable, has_cdi))
}

fn read_sharing(mut sharing: Section, is_mixed: bool, extras: &mut Extras) -> Result<()> {
    ensure!(
        sharing.take("mps")?.is_none(),
        "`sharing.mps`: linkmap cannot do MPS; use `sharing.timeSlicing`"
    );
    if let Some(value) = sharing.take_raw("timeSlicing")? {
        let mut slicing = Section::new("sharing.timeSlicing".into(), value)?.minding_case();
        extras.renames_shared = slicing.is_on("renameByDefault")?;
        extras.refuses_several_replicas = slicing.is_on("failRequestsGreaterThanOne")?;
        let resources = slicing.sections("resources")?;
        let count = resources.len();
        ensure!(
            (1..=MAX_RESOURCES).contains(&count),
            "{} must list 1 to {MAX_RESOURCES}",
            slicing.name("resources")
        );
        for resource in resources {
            read_replicas(resource.minding_case(), is_mixed, extras)?;
        }
        slicing.finish(&mut extras.warnings);
    }
    sharing.finish(&mut extras.warnings);
    Ok(())
}

fn read_replicas(mut resource: Section, is_mixed: bool, extras: &mut Extras) -> Result<()> {
    let key = resource.name("name");
    let name = resource.text("name")?.with_context(|| format!("{key} is missing"))?;
    let name = format!("{DOMAIN}{}", name.strip_prefix(DOMAIN).unwrap_or(&name));
    ResourceName::try_from(name.clone()).context(key.clone())?;
    ensure!(name == name.to_lowercase(), "{key} must be in lower case");
    if name != GPU && !(is_mixed && name.starts_with("nvidia.com/mig-")) {
        extras
            .warnings
            .push(format!("{key}: with this `migStrategy` there is no {name}, so that entry shares nothing"));
    }

    let replicas = resource.text("replicas")?.and_then(|text| text.parse::<NonZeroU32>().ok());
    let replicas = replicas.filter(|count| (2..=MAX_REPLICAS).contains(&count.get()));
    let replicas = replicas.with_context(|| {
        format!("{} must be a whole number from 2 to {MAX_REPLICAS}", resource.name("replicas"))
    })?;
    // Two entries for one resource give the same ids as the larger alone.
    extras.replicas.entry(name).and_modify(|count| *count = replicas.max(*count)).or_insert(replicas);

    // NVIDIA's plugin shares all of a resource's devices, and ignores `rename`, which is left for `finish`.
    if resource.text("devices")?.is_some_and(|devices| devices != "all") {
        let key = resource.name("devices");
        extras.warnings.push(format!("{key} is ignored, as by NVIDIA's plugin, so all devices are shared"));
    }
    resource.finish(&mut extras.warnings);
    Ok(())
}

/// Says whether containers get the IMEX channel 0.
fn read_imex(mut imex: Section, extras: &mut Extras) -> Result<bool> {
    let channels = imex.take("channelIDs")?.unwrap_or(Value::Array(Vec::new()));
    let channels = channels.as_array().map(|ids| ids.iter().map(text_of).collect_vec());
    let has_channel = channels.as_ref().is_some_and(|ids| *ids == ["0"]);
    ensure!(has_channel || channels == Some(Vec::new()), "`imex.channelIDs` must be [] or [0]");
    extras.requires_imex = imex.is_on("required")? && has_channel;
    imex.finish(&mut extras.warnings);
    Ok(has_channel)
}
