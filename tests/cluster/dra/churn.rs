//! Pods come and go at random, while the plugin and the kubelet restart and links fail.
//!
//! Each container listens on one port for each of its cards, so a second holder would find that port taken.
//! LINKMAP_SEED sets the seed, though the cluster's timing still varies.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use fastrand::Rng;
use linkmap_tests::{PATIENCE, read};

use super::*;

const AT_ONCE: usize = 9;
/// A pod that has not run after this many rounds is deleted. The kubelet retries a refused claim only after a minute.
const MAX_ROUNDS: usize = 12;
/// Each resource's file, its topology, and the sizes of the claims for it.
const RESOURCES: [(&str, &str, &[usize]); 2] =
    [("cube", "cube-mesh", &[1, 1, 2, 2, 3, 4]), ("pairs", "bridged-pairs", &[1, 2, 2])];

/// A container holds a port for each of its cards, on the host's network. The kernel frees it when the container is
/// gone and no sooner, so a second holder finds it taken. The container is slow to stop.
const SCRIPT: &str = r#"
    cards=$(env | sed -n 's/^LINKMAP_EXAMPLE_COM_[A-Z]*=//p')
    for card in $(echo $cards | tr , ' '); do
        { nc -l -p $((PORTS + ${card#gpu})) >/dev/null || echo $card >>/out/twice-$POD; } <&- &
    done
    trap 'sleep 0.3; exit' TERM
    echo $cards $(cd /dev; echo cube-* pairs-*) >/out/.$POD; mv /out/.$POD /out/$POD
    sleep 86400 & wait $!"#;

struct Created {
    resource: usize,
    size: usize,
    is_linked: bool,
    round: usize,
    /// Counts the versions that its resource's topology had had.
    versions: usize,
}

cluster_test!(no_card_is_given_twice_or_unlinked_and_no_spec_is_left);
fn no_card_is_given_twice_or_unlinked_and_no_spec_is_left() {
    let seed = std::env::var("LINKMAP_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    let mut versions = RESOURCES.map(|(file, name, _)| vec![install_topology(name, file, |_| {})]);
    for (file, ..) in RESOURCES {
        create([class_of(file, &format!("example.com/{file}"))]);
        create((1..=4).map(|size| template(&format!("{file}-true-{size}"), linked(file, size))));
        create((1..=4).map(|size| template(&format!("{file}-false-{size}"), any(file, size))));
    }
    std::fs::create_dir(scratch("out")).unwrap();
    let rules = RESOURCES.map(|(file, ..)| rule(file, "api: dra"));
    let start = || start(&[&rules[0], &rules[1]]);
    let (mut plugin, mut pods, mut running) = (start(), BTreeMap::new(), BTreeSet::new());
    let (mut names, mut events) = ((0..).map(|number| format!("pod{number}")), BTreeMap::<_, usize>::new());
    let mut faults =
        (0..).flat_map(|_| ["link fault", "plugin restart", "link fault", "kubelet restart", "link fault"]);

    let least_pods = quick_or_full(20, 200);
    let pods_between_faults = quick_or_full(2..4, 5..20);
    let mut next_fault = 5;
    for round in 0.. {
        let mut new = Vec::new();
        for name in names.by_ref().take(AT_ONCE - pods.len()) {
            let resource = usize::from(rng.u8(..3) == 0);
            let (size, is_linked) = (*rng.choice(RESOURCES[resource].2).unwrap(), rng.u8(..4) > 0);
            let created = Created { resource, size, is_linked, round, versions: versions[resource].len() };
            new.push(churn_pod(&name, &created));
            pods.insert(name, created);
        }
        if !new.is_empty() {
            create(new);
        }

        if running.len() >= next_fault {
            next_fault += rng.usize(pods_between_faults.clone());
            let fault = faults.next().unwrap();
            *events.entry(fault).or_default() += 1;
            match fault {
                "plugin restart" => {
                    plugin.stop(if rng.bool() { Signal::KILL } else { Signal::TERM });
                    plugin = start();
                }
                "kubelet restart" => restart_kubelet(&plugin),
                _ => {
                    let at = rng.usize(..RESOURCES.len());
                    let cut = |topology: &mut Value| {
                        topology["links"].as_array_mut().unwrap().retain(|_| rng.u8(..3) > 0)
                    };
                    versions[at].push(install_topology(RESOURCES[at].1, RESOURCES[at].0, cut));
                }
            }
        }
        std::thread::sleep(Duration::from_millis(700));

        for (name, created) in &pods {
            let seen = read(scratch("out").join(name));
            if !seen.is_empty() && running.insert(name.clone()) {
                add_to_cgroup(name);
                check(name, created, &seen, &versions[created.resource]);
            }
        }
        let is_over = |name: &String, created: &mut Created| {
            running.contains(name) || round - created.round > MAX_ROUNDS
        };
        let ended: Vec<_> = pods.extract_if(.., is_over).map(|(name, _)| name).collect();
        let (forced, graceful): (Vec<_>, Vec<_>) = ended.into_iter().partition(|_| rng.u8(..4) == 0);
        *events.entry("forced deletion").or_default() += forced.len();
        for (names, flags) in [(forced, "--force --grace-period=0"), (graceful, "")] {
            if !names.is_empty() {
                sh(&format!("kubectl delete pod --wait=false {flags} {} 2>&1", names.join(" ")));
            }
        }
        assert_eq!(
            sh("find $TESTBED_STATE/out -ignore_readdir_race -name 'twice-*' -print -exec cat {} +"),
            "",
            "seed {seed}"
        );
        let has_met_everything =
            events.len() == 4 && events.values().all(|&count| count >= quick_or_full(1, 2));
        if running.len() >= least_pods && has_met_everything {
            break;
        }
        assert!(round < 10 * least_pods, "only {} pods have run; {events:?}", running.len());
    }

    sh("kubectl delete pods --all --wait=false");
    wait_until_all_is_unprepared();
    println!(
        "seed {seed}: {} pods ran, and the next would be {}; {events:?}",
        running.len(),
        names.next().unwrap()
    );
}

fn churn_pod(name: &str, &Created { resource, size, is_linked, .. }: &Created) -> Value {
    let mut pod = pod_from_template(name, &format!("{}-{is_linked}-{size}", RESOURCES[resource].0));
    let out = json!({"name": "out", "hostPath": {"path": scratch("out"), "type": "DirectoryOrCreate"}});
    let env = json!([{"name": "POD", "value": name}, {"name": "PORTS", "value": (20_000 + 100 * resource).to_string()}]);
    (pod["spec"]["hostNetwork"], pod["spec"]["volumes"]) = (true.into(), json!([out]));
    let container = &mut pod["spec"]["containers"][0];
    (container["command"], container["env"]) = (json!(["sh", "-c", SCRIPT]), env);
    container["volumeMounts"] = json!([{"name": "out", "mountPath": "/out"}]);
    pod
}

/// Puts the pod's processes into a cgroup with the name that a kubelet gives it. The testbed's kubelet makes none.
fn add_to_cgroup(name: &str) {
    sh(&format!(
        r#"cgroup=/sys/fs/cgroup/kubepods/pod$(kubectl get pod {name} -o jsonpath={{.metadata.uid}})
           mkdir -p $cgroup
           for pid in $(grep -lszx POD={name} /proc/[0-9]*/environ | cut -d/ -f3); do
               echo $pid >$cgroup/cgroup.procs || test ! -e /proc/$pid
           done"#
    ));
}

/// Checks what a container has seen: its cards, and then its nodes.
fn check(name: &str, created: &Created, seen: &str, versions: &[Value]) {
    let mut words = seen.split_whitespace().filter(|word| !word.ends_with('*'));
    let cards: Vec<_> = words.next().unwrap().split(',').collect();
    let nodes: Vec<_> =
        cards.iter().map(|card| format!("{}-{card}", RESOURCES[created.resource].0)).collect();
    assert!(cards.len() == created.size && words.eq(&nodes), "{name} saw {seen}");
    let is_connected = |topology: &Value| {
        let mut reached = BTreeSet::from([cards[0]]);
        for link in cards.iter().flat_map(|_| topology["links"].as_array().unwrap()) {
            let ends = ["a", "b"].map(|end| link[end].as_str().unwrap());
            if ends.iter().all(|end| cards.contains(end)) && ends.iter().any(|end| reached.contains(end)) {
                reached.extend(ends);
            }
        }
        reached.len() == cards.len()
    };
    // Links may have failed since the pod was made, but at some time since then they must have connected its cards.
    assert!(
        !created.is_linked || versions[created.versions - 1..].iter().any(is_connected),
        "{name} got {cards:?}"
    );
}

/// The kubelet tries a failed Unprepare again, and looks for the claims of vanished pods, once a minute.
#[track_caller]
pub fn wait_until_all_is_unprepared() {
    let start = Instant::now();
    let left = || (spec_files(), sh(&format!("ls -A {FEATURES}/.linkmap/plugin-claims")), Pod::all().len());
    while left() != Default::default() {
        assert!(start.elapsed() < 3 * PATIENCE, "{:?} are left", left());
        std::thread::sleep(Duration::from_millis(500));
    }
}
