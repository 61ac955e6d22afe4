//! Makes the sidecar's part of a capture, and lets `show` replay one.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use linkmap::{
    capture::{self, Capture, FEATURES, ROOT, SIDECAR},
    config::{CardEntry, CardLists},
    host::{Host, list_directory, text, trace},
    model::{Access, SourceInfo},
    source::{self, Source, intel},
    state::StateDir,
};
use linkmap_daemon::flags;
use serde::{Deserialize, Serialize};

use crate::{
    args::{Args, Input, XeLinkFlags},
    reader::Reader,
    show,
};

const BODY: &str = "metrics.prom";
const SETTINGS: &str = "settings.json";
const SHOWN: &str = "show.json";

/// The flags on which the labels of a replay depend. None of them names a file, a server or a credential.
#[derive(Serialize, Deserialize)]
struct Settings {
    only: Option<Vec<CardEntry>>,
    except: Vec<CardEntry>,
    also: Vec<CardLists>,
    partitions: Option<String>,
    rdma: bool,
    vendor_labels: bool,
    xe_links: XeLinkFlags,
}

impl Settings {
    fn of(args: &Args) -> Self {
        let Input { only, except, also, partitions, rdma, vendor_labels, .. } = args.input.clone();
        Self { only, except, also, partitions, rdma, vendor_labels, xe_links: args.xe_links.clone() }
    }
}

/// Takes one reading, and prints it with all that it was made from. A reading that fails is captured too.
pub async fn run(args: &Args) -> Result<()> {
    trace::start();
    let mut reader = Reader::new(args, &StateDir::new(args.features_dir(), Access::ReadOnly))?;
    reader.body().into_iter().for_each(|body| *body = Some(Vec::new()));
    let shown = reader.read_settled().await.and_then(|reading| {
        Ok(show::to_json(reader.name, &reading.topology, &reading.labels(reader.name, &args.xe_links)?.known))
    });
    // A URL can have a token in it.
    let shown = shown.map_err(|error| anyhow!(format!("{error:#}").replace(&reader.place, "the source")));

    let mut capture = Capture::default();
    let directory = format!("{SIDECAR}/{}", reader.name);
    capture.add_or_note(&format!("{directory}/{SHOWN}"), shown);
    if let Some(body) = reader.body().and_then(Option::take).filter(|body| !body.is_empty()) {
        capture.add(format!("{directory}/{BODY}"), String::from_utf8_lossy(&body));
    }
    capture.add(format!("{directory}/{SETTINGS}"), serde_json::to_string_pretty(&Settings::of(args))? + "\n");
    capture.add_host_files(&Host::new(&args.input.root)?);
    linkmap_daemon::process::print(&serde_json::to_string(&capture)?)
}

/// If `--from` names a capture, returns the flags with which the sidecar that made it would read its files.
pub fn replay(args: &Args) -> Result<Args> {
    let is_capture = |path: &&Path| path.is_dir() || path.extension() == Some("gz".as_ref());
    let Some(directory) = args.input.from.as_deref().filter(is_capture) else { return Ok(args.clone()) };
    capture::check_unpacked(directory)?;
    let source = source_in(directory, args.input.source)?;
    let of_source = directory.join(SIDECAR).join(source.name);
    ensure!(
        capture::can_replay(source),
        "a capture cannot replay the source {}; pass {} to see what the sidecar read",
        source.name,
        of_source.join(SHOWN).display()
    );

    let path = of_source.join(SETTINGS);
    let plain: Args = flags::try_parse(["linkmap-sidecar".into()])?;
    ensure!(
        serde_json::to_value(Settings::of(args))? == serde_json::to_value(Settings::of(&plain))?,
        "a replay takes the flags that change labels from {}; edit them there",
        path.display()
    );
    let Settings { only, except, also, partitions, rdma, vendor_labels, xe_links } =
        serde_json::from_str(&text::read(&path)?)
            .with_context(|| format!("cannot read {}", path.display()))?;
    let from = (source == &intel::Settings::INFO).then(|| of_source.join(BODY));
    let mut replayed = args.clone();
    replayed.input = Input {
        source: Some(source),
        from,
        is_replay: true,
        root: directory.join(ROOT),
        only,
        except,
        also,
        partitions,
        rdma,
        vendor_labels,
        ..replayed.input
    };
    (replayed.xe_links, replayed.default_features_dir, replayed.dst_file_path) =
        (xe_links, directory.join(FEATURES), None);
    Ok(replayed)
}

/// Returns the `wanted` source, or else the only one of which the capture has a reading.
fn source_in(directory: &Path, wanted: Option<&'static SourceInfo>) -> Result<&'static SourceInfo> {
    let sources =
        list_directory(directory.join(SIDECAR))?.iter().filter_map(|name| source::find(name)).collect_vec();
    let names = sources.iter().map(|source| source.name).join(", ");
    ensure!(
        !sources.is_empty(),
        "{} has nothing from a sidecar; its CONTENTS.txt says why",
        directory.display()
    );
    let matching = sources.iter().copied().filter(|source| wanted.is_none_or(|wanted| wanted == *source));
    matching
        .exactly_one()
        .ok()
        .with_context(|| format!("choose one of the capture's sources with --source: {names}"))
}
