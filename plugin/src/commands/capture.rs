//! Implements `linkmap-plugin capture`. A part that fails is noted in the archive, and stops no other.

use std::{path::Path, process::Stdio, time::SystemTime};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    capture::{self, Capture, FEATURES, KUBELET, PLUGIN, SIDECAR, TOOLS},
    host::{Host, list_directory, sysfs::attribute, text, trace},
    labels,
    model::PartitionStrategy,
    report::printable_json,
    source::{Rule, SourceSettings},
    state::{self, StateDir},
};
use linkmap_daemon::process::print;
use serde_json::json;
use tokio::process::Command;

use super::{
    check,
    dry_run::DryRun,
    status,
    verify::{self, Outcome, Tools},
};
use crate::{
    args::{Args, CaptureArgs},
    config::Config,
    holders::checkpoint,
    kubelet::directory::CHECKPOINT,
};

const DRIVERS: [&str; 5] = ["nvidia", "amdgpu", "i915", "xe", "mlx5_core"];

pub async fn run(args: &Args, flags: &CaptureArgs) -> Result<()> {
    trace::start();
    let options = args.scan_options()?;
    let mut capture = Capture::default();
    capture.add(capture::VERSIONS, versions(&options.host)?);
    let rules = Config::load(args.config.as_deref()).map(|config| config.rules).unwrap_or_default();
    add_config(&mut capture, args.config.as_deref(), &rules);
    add_state(&mut capture, args);

    // A sidecar's pod lacks the host's /dev, and every card would seem to have lost its device nodes there.
    let sees_devices = options.host.has("/dev");
    if sees_devices {
        let checked = DryRun::new(args).await.map(|dry_run| check::report(dry_run, true).0);
        capture.add_or_note(&format!("{PLUGIN}/check.json"), checked);
        let status = status::describe(args).await.and_then(|status| Ok(printable_json(&status)?));
        capture.add_or_note(&format!("{PLUGIN}/status.json"), status);
    } else {
        capture
            .missing
            .push("the results that depend on the host's /dev, which only a plugin's pod sees".into());
    }
    let (mut tools, mut outcomes) = (Tools::default(), Vec::new());
    for rule in verify::whole_cards(&rules, true) {
        let mut options = options.clone();
        // NVIDIA's runtime puts the cards' nodes into the pod, and the host lacks them if its driver is in a container.
        if flags.for_kubectl && matches!(rule.source, SourceSettings::Nvidia(_)) {
            options.host.root = "/".into();
        } else if !sees_devices {
            continue;
        }
        outcomes.extend(verify::verify(&rule, &options, false, &mut tools).await?);
    }
    add_verified(&mut capture, &outcomes, tools);
    capture.add_host_files(&options.host);

    if flags.for_kubectl {
        return print(&serde_json::to_string(&capture)?);
    }
    if !flags.sidecar_flags.is_empty() {
        add_sidecar(&mut capture, args, &flags.sidecar_flags).await;
    }
    for Outcome { source, .. } in outcomes {
        if !capture.has(format!("{SIDECAR}/{source}")) {
            add_sidecar(&mut capture, args, &sidecar_flags(source, &rules)?).await;
        }
    }
    print(&capture.save(&flags.file)?)
}

fn versions(host: &Host) -> Result<String> {
    let driver = |name: &str| {
        let version: String = attribute(host.path(&format!("sys/module/{name}/version")))?;
        Some((name.to_owned(), version.into()))
    };
    Ok(printable_json(&json!({
        "capture": capture::VERSION,
        "time": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        "linkmap": env!("CARGO_PKG_VERSION"),
        "architecture": std::env::consts::ARCH,
        "kernel": attribute::<String>("/proc/sys/kernel/osrelease"),
        "drivers": DRIVERS.into_iter().filter_map(driver).collect::<serde_json::Map<_, _>>(),
    }))?)
}

fn add_config(capture: &mut Capture, config: Option<&Path>, rules: &[Rule]) {
    let Some(config) = config else {
        return capture
            .missing
            .push("a config, since --config names none, so the results are for the default".into());
    };
    for rule in rules {
        if let SourceSettings::File(settings) = &rule.source {
            let name = settings.file.file_name().unwrap_or_default().display();
            capture.add_or_note(&format!("{}/{name}", capture::CONFIG), text::read(&settings.file));
        }
    }
    capture.add_or_note(capture::CONFIG_FILE, text::read(config));
}

/// Adds linkmap's own files in NFD's directory, and the kubelet's checkpoint.
fn add_state(capture: &mut Capture, args: &Args) {
    let features = &args.features_dir;
    let names = list_directory(features).unwrap_or_default();
    let label_files =
        names.iter().filter(|name| labels::file::is_own(features, name)).map(|name| features.join(name));
    let state = walkdir::WalkDir::new(StateDir::path_in(features)).into_iter().flatten();
    let records = state.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path);
    for path in label_files.chain(records.filter(|path| path.extension() == Some("json".as_ref()))) {
        let name = path.strip_prefix(features).unwrap_or(&path).display();
        let text = text::read(&path).and_then(|text| state::for_capture(&text));
        capture.add_or_note(&format!("{FEATURES}/{name}"), text);
    }
    let path = args.plugin_dir.join(CHECKPOINT);
    if path.exists() {
        let text = text::read(&path).and_then(|text| checkpoint::for_capture(&text));
        capture.add_or_note(&format!("{KUBELET}/{CHECKPOINT}"), text);
    }
}

/// Adds the result of `verify`, and what the tools printed.
fn add_verified(capture: &mut Capture, outcomes: &[Outcome], tools: Tools) {
    let error = |outcome: &Outcome| outcome.error.as_ref().map(|error| format!("  error: {error}\n"));
    let texts = outcomes.iter().map(|outcome| verify::to_text(outcome) + &error(outcome).unwrap_or_default());
    let result = Some(texts.collect::<String>()).filter(|text| !text.is_empty());
    capture.add(format!("{PLUGIN}/verify.txt"), result.unwrap_or("nothing was compared\n".into()));
    for (command, [stdout, stderr]) in tools.printed {
        let path = format!("{TOOLS}/{}", command.split([' ', '-']).filter(|word| !word.is_empty()).join("-"));
        capture.add(format!("{path}.txt"), without_processes(&stdout));
        if !stderr.is_empty() {
            capture.add(format!("{path}.stderr.txt"), stderr);
        }
    }
}

/// Takes the processes out of nvidia-smi's report, since their names can be whole command lines.
fn without_processes(report: &str) -> String {
    let mut parts = report.split("<process_info>");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |kept, part| kept + part.rsplit_once("</process_info>").map_or("", |(_, after)| after))
}

/// Returns the flags that the chart gives the sidecar of a source, for these rules.
fn sidecar_flags(source: &str, rules: &[Rule]) -> Result<Vec<String>> {
    let rules = rules.iter().map(|rule| &rule.common).filter(|rule| rule.source.name == source).collect_vec();
    let mut flags = vec![format!("--source={source}")];
    if !rules.iter().any(|rule| rule.cards.keeps_all()) {
        for lists in rules.iter().flat_map(|rule| rule.cards.lists()) {
            flags.push(format!("--also={}", serde_json::to_string(lists)?));
        }
    }
    let partitions =
        rules.iter().map(|rule| rule.partitions).max_by_key(|&how| how != PartitionStrategy::Skip);
    flags.extend(partitions.map(|how| format!("--partitions={how:?}").to_lowercase()));
    flags.extend(rules.iter().any(|rule| rule.rdma).then(|| "--rdma".into()));
    Ok(flags)
}

/// Adds what the sidecar reads with these flags. Only that program can scrape xpumanager.
async fn add_sidecar(capture: &mut Capture, args: &Args, flags: &[String]) {
    let ask = async {
        let program = std::env::current_exe()?.with_file_name("linkmap-sidecar");
        let mut command = Command::new(&program);
        command.arg("--root").arg(&args.root).arg("--features-dir").arg(&args.features_dir).args(flags);
        let output = command
            .arg("capture")
            .stdin(Stdio::null())
            .stderr(Stdio::inherit())
            .stdout(Stdio::piped())
            .spawn();
        let output = output.with_context(|| format!("cannot run {}; install it there", program.display()))?;
        let output = output.wait_with_output().await?;
        ensure!(output.status.success(), "linkmap-sidecar failed ({})", output.status);
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    match ask.await {
        Ok(part) => capture.merge("".as_ref(), part),
        Err::<_, anyhow::Error>(error) => capture.missing.push(format!("the sidecar's reading: {error:#}")),
    }
}
