//! Keeps pods coming and going, and checks what their containers get and what becomes of them.

use std::{
    collections::BTreeMap,
    fs,
    thread::sleep,
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use linkmap_tests::{cluster::*, dra::*, read, wait_until};
use serde_json::{Value, json};

use super::node::{ADAPTERS, Accident, Node, RESOURCES, SWITCHING};

const AT_ONCE: usize = 10;
/// A container starts within this time of the runtime's look at its nodes.
const START_TIME: Duration = Duration::from_secs(5);

/// A container holds a port for each of its devices, so a second holder finds it taken. At each start it reports its
/// ids, its nodes and their minor numbers.
const SCRIPT: &str = r#"
    ids=$(env | sed -n 's/^LINKMAP_EXAMPLE_COM_[A-Z]*=//p' | tr , ' ')
    for id in $ids; do
        { nc -l -p $((PORTS + ${id#$RESOURCE})) >/dev/null; [ $? = 1 ] && echo $id >/out/twice-$POD; } <&- &
    done
    trap exit TERM
    cd /dev; report=$(mktemp /out/.$POD.XXXXXX)
    echo $ids / $(stat -c '%n %T' counted? claimed? switching? stick? dongle? ttyUSB? 2>/dev/null) >$report
    mv $report /out/${report#/out/.}
    sleep 86400 & wait $!"#;

/// Says why the kubelet may reject a pod that has not run since the boot: by a part of its message, and in short.
const REJECTIONS: [(&str, &str); 9] = [
    ("no healthy devices present", "the kubelet had no healthy id of the resource"),
    ("requested number of devices unavailable", "the kubelet had too few healthy ids"),
    ("Node didn't have enough resource", "the kubelet had too few healthy ids"),
    ("previously allocated devices are no longer healthy", "its device was unhealthy after a reboot"),
    ("code = FailedPrecondition", "the plugin refused an id that had just become unusable"),
    ("code = Unavailable", "the plugin went away during a call"),
    ("code = Canceled", "the plugin went away during a call"),
    ("cannot allocate unregistered device", "no plugin had registered the resource"),
    ("unknown Device Plugin", "no plugin had registered the resource"),
];

struct Created {
    resource: usize,
    /// Counts the accidents after which it is deleted.
    life: u32,
    has_run: bool,
    is_rebooted: bool,
}

#[derive(Default)]
pub struct Pods {
    live: BTreeMap<String, Created>,
    /// Maps the name of each pod so far to its resource and its size.
    all: BTreeMap<String, (usize, usize)>,
    starts: usize,
    last_accidents: Vec<Accident>,
    rejections: BTreeMap<String, usize>,
}

impl Pods {
    /// Checks the pods, and replaces those whose time is up.
    pub fn churn(&mut self, node: &Node, rng: &mut Rng) {
        sleep(Duration::from_millis(rng.u64(300..1200)));
        self.check(node);
        self.live.values_mut().for_each(|created| created.life -= 1);
        let ended: Vec<_> =
            self.live.extract_if(.., |_, created| created.life == 0).map(|(name, _)| name).collect();
        if !ended.is_empty() {
            sh(&format!("kubectl delete pod --wait=false {}", ended.join(" ")));
        }
        let mut new = Vec::new();
        while self.live.len() < AT_ONCE {
            let resource = rng.usize(..RESOURCES.len());
            let size = if resource <= SWITCHING { rng.usize(1..=2) } else { 1 };
            // Some pods are written for the API that the resource had before.
            let is_dra = node.is_dra(resource) ^ (resource == SWITCHING && rng.u8(..4) == 0);
            new.push(self.add(resource, size, is_dra, rng.u32(3..9)));
        }
        if !new.is_empty() {
            create(new);
        }
        sleep(Duration::from_millis(rng.u64(..600)));
    }

    pub fn note(&mut self, accident: Accident) {
        self.last_accidents.push(accident);
        self.live.values_mut().for_each(|created| created.is_rebooted |= accident == Accident::Reboot);
    }

    /// Runs one pod for all devices of each resource.
    pub fn take_everything(&mut self, node: &Node) {
        self.check_reports(node);
        self.live.clear();
        create((0..RESOURCES.len()).map(|at| self.add(at, RESOURCES[at].1, node.is_dra(at), 1)));
        wait_until(|| {
            self.check(node);
            self.live.values().all(|created| created.has_run)
        });
        assert_eq!(self.live.len(), RESOURCES.len(), "{:#?}", self.rejections);
    }

    pub fn summary(&self) -> String {
        format!("{} pods, {} container starts; rejected: {:#?}", self.all.len(), self.starts, self.rejections)
    }

    pub fn check(&mut self, node: &Node) {
        self.check_reports(node);
        for pod in Pod::all().into_iter().filter(|pod| pod.phase() == "Failed") {
            let Some(created) = self.live.remove(pod.name()) else { continue };
            let resource = RESOURCES[created.resource].0;
            let is_killed = created.has_run && !created.is_rebooted;
            assert!(!is_killed || is_admitted_too_early(&pod, resource), "a running pod was killed: {pod:?}");
            let cause = REJECTIONS.iter().find(|(part, _)| pod.message().contains(part));
            let (_, cause) = cause.unwrap_or_else(|| panic!("it was rejected for another reason: {pod:?}"));
            let when = match self.last_accidents.last() {
                _ if is_killed => "it was running, and the kubelet did not wait for the plugin".into(),
                _ if created.is_rebooted => "it was there at a reboot".into(),
                last => format!("seen after {:?}", last.unwrap()),
            };
            println!("{pod:?}");
            *self.rejections.entry(format!("{resource}: {cause}; {when}")).or_default() += 1;
            sh(&format!("kubectl delete pod --wait=false {}", pod.name()));
        }
    }

    fn add(&mut self, resource: usize, size: usize, is_dra: bool, life: u32) -> Value {
        let name = format!("pod{}", self.all.len());
        let kind = RESOURCES[resource].0;
        let single = format!("{kind}-1");
        let mut pod = match (is_dra, size) {
            (false, _) => with_init_container(pod(&name, &format!("example.com/{kind}"), size as u32)),
            (true, 2) if life.is_multiple_of(2) => {
                with_second_claim(pod_from_template(&name, &single), &single)
            }
            (true, _) => pod_from_template(&name, &format!("{kind}-{size}")),
        };
        let out = json!({"name": "out", "hostPath": {"path": scratch("out"), "type": "DirectoryOrCreate"}});
        (pod["spec"]["hostNetwork"], pod["spec"]["volumes"]) = (true.into(), json!([out]));
        let variables = [
            ("POD", name.clone()),
            ("RESOURCE", kind.into()),
            ("PORTS", (20_000 + 10 * resource).to_string()),
        ];
        let container = &mut pod["spec"]["containers"][0];
        container["env"] =
            variables.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        container["command"] = json!(["sh", "-c", SCRIPT]);
        container["volumeMounts"] = json!([{"name": "out", "mountPath": "/out"}]);
        self.all.insert(name.clone(), (resource, size));
        self.live.insert(name, Created { resource, life, has_run: false, is_rebooted: false });
        pod
    }

    fn check_reports(&mut self, node: &Node) {
        for file in fs::read_dir(scratch("out")).into_iter().flatten().flatten() {
            let name = file.file_name().into_string().unwrap();
            let seen = read(file.path());
            assert!(!name.starts_with("twice"), "{name}: {seen}");
            let Some((pod, _)) = name.split_once('.').filter(|(pod, _)| !pod.is_empty()) else { continue };
            let (resource, size) = self.all[pod];
            let (ids, nodes) = seen.split_once('/').unwrap();
            let ids: Vec<_> = ids.split_whitespace().collect();
            let nodes: Vec<_> = nodes.split_whitespace().collect();
            assert!(ids.len() == size && nodes.iter().step_by(2).eq(&ids), "{pod} saw {seen}");
            assert!(ids.iter().all(|id| id.starts_with(RESOURCES[resource].0)), "{pod} saw {seen}");
            for pair in nodes.chunks(2).filter(|_| resource > SWITCHING) {
                let own = own_minors(node, pair[0], file.metadata().unwrap().modified().unwrap());
                assert!(
                    own.contains(&pair[1].parse().unwrap()),
                    "{pod} saw {seen}, and its adapter was {own:?}"
                );
            }
            self.live.get_mut(pod).into_iter().for_each(|created| created.has_run = true);
            self.starts += 1;
            fs::remove_file(file.path()).unwrap();
        }
    }
}

/// Lists the minor numbers that an adapter has had just before a container started.
fn own_minors(node: &Node, adapter: &str, started: SystemTime) -> Vec<u32> {
    let at = ADAPTERS.iter().position(|name| *name == adapter).unwrap();
    let first = node.minors.iter().rposition(|(time, _)| *time + START_TIME < started).unwrap();
    node.minors[first..].iter().filter(|(time, _)| *time <= started).map(|(_, minors)| minors[at]).collect()
}

/// Says whether the kubelet refused the pod within a second of opening its socket, and before it had taken the
/// resource's device list. No plugin can prevent that.
fn is_admitted_too_early(pod: &Pod, resource: &str) -> bool {
    let log = log_of("kubelet");
    let is_refusal = |line: &&str| line.contains("Pod admission denied") && line.contains(pod.uid());
    let Some(refusal) = log.lines().find(is_refusal) else { return false };
    let before = log.split_once(refusal).unwrap().0;
    let (earlier, since_start) = before.rsplit_once("Starting device plugin registration server").unwrap();
    // A line starts as in `I1231 04:24:27.155808`.
    let seconds =
        |line: &str| line[6..21].split(':').fold(0.0, |sum, part| 60.0 * sum + part.parse::<f64>().unwrap());
    let has_list = since_start.contains(&format!("for resource\" resourceName=\"example.com/{resource}\""));
    !has_list && seconds(refusal) - seconds(earlier.lines().last().unwrap()) < 1.0
}
