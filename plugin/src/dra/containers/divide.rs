//! Divides what each container should get among the CDI devices of its requests. No I/O.
//!
//! Where two CDI devices set one variable, the runtime keeps the last. The kubelet passes one claim's requests in the
//! order in which the container names them, but the claims in any order.

use itertools::Itertools;
use linkmap::model::ContainerEdits;

const SHARED_REQUEST: &str = "it has several requests, and shares one with a container that needs other variables. \
     Put the requests into one claim, and let each container name one request or the whole claim. \
     If Kubernetes made the claim, let an init container ask for no more cards than the next container, or for more than all \
     later ones. NVIDIA's cards need no variable with `cdi-kind`";

/// Says what one container should get.
pub struct Wanted {
    /// Lists the positions of its requests, claim by claim.
    pub claims: Vec<Vec<usize>>,
    /// What it gets through the device plugin API.
    pub given: ContainerEdits,
    /// All that it should get, or the reason why its devices do not go together.
    pub edits: Result<ContainerEdits, String>,
}

/// Returns the edits of each request, given those that it has `alone`, and the containers that they do not serve.
///
/// One request of each such container gets no edits at all, so that the container does not start with wrong ones.
pub fn divide(
    alone: &[ContainerEdits],
    containers: &[Wanted],
) -> (Vec<Option<ContainerEdits>>, Vec<(usize, String)>) {
    let users =
        |request: usize| containers.iter().filter(move |container| container.requests().contains(&request));
    let parts =
        |request: usize| users(request).filter_map(move |user| Some((user, user.part(request, alone)?)));
    let is_agreed = |request: usize| parts(request).map(|(_, part)| part).all_equal();
    let edits_of = |request: usize| {
        let has_stand_in = |user: &Wanted| {
            let sets_the_same =
                |other: usize| alone[request].env.keys().all(|name| alone[other].env.contains_key(name));
            user.requests().any(|other| is_agreed(other) && sets_the_same(other))
        };
        // A container with more requests may still get its variables from a later one.
        let dependent = parts(request).filter(|(user, _)| !has_stand_in(user));
        let smallest = dependent.min_by_key(|(user, _)| user.requests().count()).map(|(_, part)| part);
        smallest.or_else(|| {
            parts(request).map(|(_, part)| part).reduce(|mut common, part| {
                common.env.retain(|name, value| part.env.get(name) == Some(value));
                common
            })
        })
    };
    let must_change = |request: &usize| users(*request).any(|user| user.check(alone).is_err());
    let changed = |request| Some(request).filter(must_change).and_then(edits_of);
    let edits =
        alone.iter().enumerate().map(|(at, alone)| changed(at).unwrap_or(alone.clone())).collect_vec();

    let failures = containers.iter().map(|container| container.check(&edits).err());
    let unserved = failures.enumerate().filter_map(|(at, cause)| Some((at, cause?))).collect_vec();
    let served_users = |request: &usize| users(*request).filter(|user| user.check(&edits).is_ok()).count();
    let withheld = unserved
        .iter()
        .filter_map(|(at, _)| containers[*at].requests().min_by_key(served_users))
        .collect_vec();
    let edits = edits.iter().enumerate().map(|(at, edits)| (!withheld.contains(&at)).then(|| edits.clone()));
    (edits.collect(), unserved)
}

impl Wanted {
    fn requests(&self) -> impl Iterator<Item = usize> {
        self.claims.iter().flatten().copied()
    }

    /// Returns the part of the wanted edits that one request can provide. That has no other request's device node.
    fn part(&self, request: usize, alone: &[ContainerEdits]) -> Option<ContainerEdits> {
        let mut part = self.edits.clone().ok()?;
        // The device plugin API may have set a variable that must now cover the claims too.
        let is_overridden = |name: &String, value: &String| {
            self.given.env.get(name) != Some(value)
                && self.requests().all(|other| !alone[other].env.contains_key(name))
        };
        let alone = &alone[request];
        part.env.retain(|name, value| alone.env.contains_key(name) || is_overridden(name, value));
        part.nodes.retain(|node| alone.host_nodes().contains(&node.host_path.as_str()));
        part.mounts.retain(|path, _| alone.mounts.contains_key(path));
        part.cdi_devices.clone_from(&alone.cdi_devices);
        Some(part)
    }

    /// Fails unless these edits of the requests give the container what it should get, in any order of its claims.
    fn check(&self, edits: &[ContainerEdits]) -> Result<(), String> {
        let wanted = self.edits.as_ref()?;
        let mut all = self.given.clone();
        for requests in &self.claims {
            let mut of_claim = ContainerEdits::default();
            requests.iter().for_each(|&request| of_claim.merge(&edits[request]));
            if wanted.lacks(&of_claim).is_some() {
                return Err(SHARED_REQUEST.into());
            }
            all.merge(&of_claim);
        }
        all.lacks(wanted).map_or(Ok(()), |_| Err(SHARED_REQUEST.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives a container a node for each of these requests, and lists them in a variable.
    fn edits(requests: impl IntoIterator<Item = usize>) -> ContainerEdits {
        let requests = requests.into_iter().sorted().collect_vec();
        let mut edits = ContainerEdits::of_nodes(requests.iter().map(|request| format!("/dev/{request}")));
        edits.set_env("CARDS", requests.iter().join(","));
        edits
    }

    fn container(claims: Vec<Vec<usize>>) -> Wanted {
        Wanted { edits: Ok(edits(claims.concat())), given: ContainerEdits::default(), claims }
    }

    #[test]
    fn only_containers_whose_variables_contradict_each_other_are_not_served() {
        for (containers, unserved) in [
            ("0|1", None),
            ("01 2|3", None),
            ("0|1 0|2", None),
            ("0 01 012", None),
            ("0 10", Some(1)),
            ("0 0|1", Some(1)),
        ] {
            let requests = |claim: &str| claim.bytes().map(|digit| usize::from(digit - b'0')).collect();
            let wanted = containers.split(' ').map(|text| container(text.split('|').map(requests).collect()));
            let (_, found) = divide(&[0, 1, 2, 3].map(|request| edits([request])), &wanted.collect_vec());
            assert_eq!(
                found.iter().map(|(at, _)| *at).collect_vec(),
                Vec::from_iter(unserved),
                "{containers}"
            );
        }
    }

    #[test]
    fn a_container_that_can_start_gets_exactly_its_devices_in_any_order_of_its_claims() {
        let alone = (0..6).map(|request| edits([request])).collect_vec();
        let mut combined = 0;
        for seed in 0..1000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let containers = (0..rng.usize(1..4)).map(|_| {
                let count = rng.usize(1..4);
                let mut requests = rng.choose_multiple(0..6, count);
                rng.shuffle(&mut requests);
                let by_claim = requests.into_iter().into_group_map_by(|request| request / 2);
                container(by_claim.into_values().sorted().collect())
            });
            let containers = containers.collect_vec();
            let (divided, unserved) = divide(&alone, &containers);
            assert!(containers.len() > 1 || unserved.is_empty(), "seed {seed}");
            for container in &containers {
                for claims in container.claims.iter().permutations(container.claims.len()) {
                    let applied = claims.into_iter().flatten().try_fold(edits([]), |mut all, &request| {
                        all.merge(divided[request].as_ref()?);
                        Some(all)
                    });
                    combined += usize::from(applied.is_some() && container.claims.len() > 1);
                    assert!(applied.is_none() || applied == container.edits.clone().ok(), "seed {seed}");
                }
            }
        }
        assert!(combined > 1000, "{combined}");
    }
}
