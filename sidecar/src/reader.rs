//! Takes readings from xpumanager, from a source's scanner, or from the file that `--from` names.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use linkmap::{
    config::CardNames,
    history::{ALIAS, Histories, History},
    host::Host,
    input::{
        failure::{Cause, Failure},
        file::{Format, InputFile},
        xpum::{self, ScrapeParser},
    },
    labels::facts,
    model::{DeviceInfo, Link, SourceInfo, topology::file::TopologyFile},
    source::{Source as _, file, intel, pci::PciReader},
    state::StateDir,
};

use crate::{
    args::{Args, Scope},
    http::Exporter,
    pcie_metrics::PcieFigures,
    reading::Reading,
    scan_thread::ScanThread,
    status::Details,
    xe_links,
};

/// Intel's links are not in sysfs, so the sidecar scrapes xpumanager and does not use that source's scanner.
const INTEL: &SourceInfo = &intel::Settings::INFO;

/// Takes readings of one source.
pub struct Reader {
    /// Names the source, after which the labels and files are named.
    pub name: &'static str,
    /// Says where readings come from, for messages.
    pub place: String,
    kind: Kind,
    parser: ScrapeParser,
    pub history: History,
    pub scope: Scope,
    host: Host,
    /// Is true if the cards are taken to be this node's, and so are looked up in sysfs.
    is_local: bool,
    pci: PciReader,
    rdma: bool,
}

enum Kind {
    Exporter(Exporter),
    SavedBody(InputFile),
    TopologyFile(InputFile),
    Scanner(ScanThread),
}

impl Reader {
    /// Sets up the source, whose history is in `state`.
    pub fn new(args: &Args, state: &StateDir) -> Result<Self> {
        let input = &args.input;
        let source = input.source.unwrap_or(INTEL);
        let stored = Histories::in_files(state, "sidecar");
        let mut name = source.name;
        let (place, kind) = if let Some(path) = &input.from {
            let file = InputFile::open(path)?;
            let place = path.display().to_string();
            match file.format {
                Format::Topology { source: None } => {
                    name = input.source.unwrap_or(&file::Settings::INFO).name;
                    (place, Kind::TopologyFile(file))
                }
                Format::Matrix { source: found } | Format::Topology { source: Some(found) } => {
                    let agrees = input.source.is_none() || name == found;
                    ensure!(agrees, "{place} describes {found} cards, and is not for --source {name}");
                    name = found;
                    (place, Kind::TopologyFile(file))
                }
                Format::Other if source == INTEL => (place, Kind::SavedBody(file)),
                Format::Other => bail!(
                    "{place} is text of no known kind for --source {name}; expected a topology file or a matrix"
                ),
            }
        } else if source == INTEL {
            let exporter = Exporter::new(input)?;
            (exporter.url.to_string(), Kind::Exporter(exporter))
        } else {
            ensure!(input.url.is_none(), "--url applies to --source intel only");
            (format!("the {name} driver"), Kind::Scanner(ScanThread::start(source, input, stored.clone())?))
        };
        // A topology file that labels this node describes it. Any other file may be of any node.
        let labels_this_node = args.command.is_none() && !args.prints_labels();
        let is_local = match &kind {
            Kind::Exporter(_) | Kind::Scanner(_) => true,
            Kind::TopologyFile(_) => labels_this_node && name == file::Settings::INFO.name,
            Kind::SavedBody(_) => input.is_replay,
        };
        let history = if is_local { stored.of(name) } else { History::default() };
        Ok(Self {
            name,
            place,
            is_local,
            pci: PciReader::default(),
            kind,
            parser: ScrapeParser::new(history.clone()),
            history,
            scope: input.scope(),
            host: Host::new(&input.root)?,
            rdma: input.rdma,
        })
    }

    /// Returns the place where it keeps the body of its last scrape, which it does only if that is `Some`.
    pub fn body(&mut self) -> Option<&mut Option<Vec<u8>>> {
        let Kind::Exporter(exporter) = &mut self.kind else { return None };
        Some(&mut exporter.body)
    }

    /// Returns what the metrics say of the reading's cards, beside their topology.
    pub fn details(&self, reading: &Reading) -> Details {
        let devices = &reading.topology.devices;
        // A card whose id can change is remembered by its address.
        let id = |key: &String| {
            let is_there = |device: &&DeviceInfo| device.pci.is_some() && device.pci == key.parse().ok();
            let device =
                devices.iter().find(|device| device.id == *key).or_else(|| devices.iter().find(is_there));
            device.map(|device| device.id.clone())
        };
        let local = devices.iter().filter(|_| self.is_local);
        let pcie = local.map(|card| (card.id.clone(), PcieFigures::read(&self.host, card))).collect();
        self.history.update(|known| {
            // A scanner and the parser note their links themselves.
            if matches!(self.kind, Kind::TopologyFile(_)) {
                known.note_links(&reading.snapshot().links, |id| reading.snapshot().position(id).is_some());
            }
            let link = |link: &Link| Some(Link::new(id(&link.a)?, id(&link.b)?, link.lanes));
            let aliases =
                known.cards.iter().filter_map(|(key, card)| id(key).zip(card.facts.get(ALIAS).cloned()));
            let lost = known.cards.values().filter(|card| card.is_lost && reading.topology.degraded);
            let lost = lost.filter_map(|card| card.info.pci);
            Details {
                widest_links: known.widest_links.iter().filter_map(link).collect(),
                plugin_ids: aliases.collect(),
                vanished: lost
                    .filter(|address| devices.iter().all(|card| card.pci != Some(*address)))
                    .collect(),
                pcie,
            }
        })
    }

    pub async fn read(&mut self) -> Result<Reading, Failure> {
        let mut reading = match &mut self.kind {
            // A scanner checks sysfs and applies the filter itself.
            Kind::Scanner(thread) => return thread.read(self.scope.clone()).await,
            Kind::Exporter(exporter) => {
                self.parser.accept(exporter.scrape(self.parser.filter()).await)?.into()
            }
            Kind::SavedBody(file) => self.parser.accept(file.filter_lines())?.into(),
            Kind::TopologyFile(file) => {
                let TopologyFile { topology, warnings } =
                    file.topology().map_err(|error| Cause::File.because(error))?;
                let xe_links = (self.name == INTEL.name).then(|| xe_links::of_topology(&topology));
                Reading { topology, xe_links, warnings, ..Reading::default() }
            }
        };
        if self.is_local {
            reading.edit_devices(|devices| self.pci.check(&self.host, &self.history, devices, self.rdma));
        }
        if !self.scope.cards.keeps_all() {
            self.apply_filter(&mut reading).map_err(|error| Cause::File.because(error))?;
        }
        if self.is_local && !matches!(self.kind, Kind::TopologyFile(_)) {
            reading.unknown_labels =
                facts::unknown_keys(self.name, &reading.topology, None).unwrap_or_default();
        }
        Ok(reading)
    }

    fn apply_filter(&self, reading: &mut Reading) -> Result<()> {
        let devices = &reading.topology.devices;
        let is_file = matches!(self.kind, Kind::TopologyFile(_));
        let addresses: Option<Vec<_>> = devices.iter().map(|device| device.pci).collect();
        let (is_kept, warnings) = match addresses.filter(|_| !is_file) {
            Some(listed) => {
                // These cards are at fault, and no longer in the topology. A fault that names no card has no address.
                let lost = self.history.update(|known| {
                    let lost = known.cards.iter().filter(|(_, card)| card.is_lost);
                    lost.map(|(key, _)| key.parse().ok()).collect_vec()
                });
                let all = listed.iter().chain(lost.iter().flatten()).copied().collect_vec();
                let (left_out, warnings) =
                    intel::filter::left_out(&self.host, &self.history, &self.scope.cards, &all)?;
                reading.topology.degraded &=
                    lost.iter().any(|card| card.is_none_or(|card| !left_out.contains(&card)));
                (listed.iter().map(|card| !left_out.contains(card)).collect(), warnings)
            }
            None => {
                let chosen = self.scope.cards.choose(&CardNames::of_devices(devices));
                (chosen.is_kept, chosen.warnings)
            }
        };
        let number =
            |at: usize| xpum::device_number(&devices[at].id).filter(|_| !is_file).unwrap_or(at as u32);
        let left_out = is_kept.iter().positions(|is_kept| !is_kept).map(|at| (at, number(at))).collect_vec();
        reading.leave_out(&left_out);
        reading.warnings.extend(warnings);
        Ok(())
    }

    /// Takes a reading for a single run, and repeats at once the scrapes that must confirm a body with
    /// missing rows.
    pub async fn read_settled(&mut self) -> Result<Reading> {
        let mut result = self.read().await;
        for _ in 1..xpum::AGREEING_SCRAPES {
            if result.as_ref().is_err_and(|failure| failure.cause == Cause::Incomplete) {
                result = self.read().await;
            }
        }
        result.map_err(|failure| anyhow::anyhow!(self.describe(&failure)))
    }

    pub fn describe(&self, failure: &Failure) -> String {
        if matches!(failure.cause, Cause::File | Cause::Driver) {
            failure.to_string()
        } else {
            format!("{}: {failure}", self.place)
        }
    }
}
