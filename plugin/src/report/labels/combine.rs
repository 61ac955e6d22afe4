//! Turns what the node's resources have free into the labels of each source, and of each resource. No I/O.

use itertools::{Itertools, chain};
use linkmap::labels::{
    Label, Labels, facts,
    free::{self, FreePicks},
};

use super::resources::{FreeResource, Offer};

const MESH_SIZE: &str = "free-mesh-size";

/// Makes the labels for the file of `node_group`, from the resources of `all` plugins on the node.
/// Those that depend on the links stay open for the sources with `unknown_links`.
pub fn labels(all: &[FreeResource], node_group: Option<&str>, unknown_links: &[&str]) -> Labels {
    let is_withdrawn = |source: &str| all.iter().any(|one| one.source == source && one.has_unknown_holder);
    let in_file =
        || all.iter().filter(|one| one.node_group.as_deref() == node_group && !is_withdrawn(&one.source));
    let mut known = Vec::new();
    let mut unknown = unknown_links
        .iter()
        .filter(|source| !is_withdrawn(source))
        .map(|&source| source.to_owned())
        .collect_vec();
    for source in in_file().map(|resource| &resource.source).sorted().dedup() {
        let resources = all.iter().filter(|resource| resource.source == *source).collect_vec();
        let mesh_size = resources.iter().map(|resource| resource.mesh_size).max().unwrap_or(0);
        known.extend(facts::label(source, MESH_SIZE, mesh_size));
        known.extend(cordoned(source, &resources));
        // Pods are ranked by these labels when they ask for whole cards, so shares and parts must not raise them.
        known.extend(of_resources(source, &resources.into_iter().max_set_by_key(|one| one.offer)));
    }
    let with_own_labels =
        in_file().filter(|resource| resource.offer != Offer::Unranked && resource.may_have_siblings);
    for (name, resources) in
        with_own_labels.into_group_map_by(|one| &one.name).into_iter().sorted_by_key(|one| one.0)
    {
        let prefix = name.replace('/', "_");
        known.extend(of_resources(&prefix, &resources));
        known.extend(cordoned(&prefix, &resources));
        unknown.extend(unknown_links.contains(&&*resources[0].source).then_some(prefix));
    }
    let unknown = unknown.iter().cartesian_product(chain([MESH_SIZE], free::OF_LINKS));
    Labels::new(known, unknown.map(|(prefix, fact)| facts::key(prefix, fact)).collect())
}

/// Counts the cards that are cordoned, in whole or in part.
fn cordoned(prefix: &str, resources: &[&FreeResource]) -> Option<Label> {
    facts::label(
        prefix,
        "cordoned",
        resources.iter().flat_map(|resource| &resource.cordoned).unique().count(),
    )
    .ok()
}

/// Counts the cards of these resources together, and takes the best of their picks. A key that is too long is left out.
fn of_resources(prefix: &str, resources: &[&FreeResource]) -> Vec<Label> {
    let cards =
        resources.iter().flat_map(|resource| resource.cards.iter().cloned()).into_grouping_map().min();
    let picks =
        resources.iter().map(|resource| resource.picks.clone()).fold(FreePicks::default(), FreePicks::best);
    let facts = picks.facts(cards.values().filter(|&&is_free| is_free).count(), cards.len());
    facts.into_iter().flat_map(|(name, value)| facts::label(prefix, &name, value)).collect()
}
