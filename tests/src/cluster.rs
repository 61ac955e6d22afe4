//! Drives a real one-node Kubernetes through kubectl.

use std::{
    collections::BTreeMap,
    env,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use serde_json::{Value, json};

use crate::{
    http::get,
    process::{Process, program, succeeds},
    read, read_json, repository, wait_for, wait_until, write,
};

pub const NODE: &str = "node1";
pub const NODE_IP: &str = "10.213.0.1";
pub const BUSYBOX: &str = "testbed.local/busybox:1";
pub const FEATURES: &str = "/etc/kubernetes/node-feature-discovery/features.d";
pub const PLUGINS: &str = "/var/lib/kubelet/device-plugins";
pub const FACTS: &str = "linkmap.feature.node.kubernetes.io";
pub const EXTENDER: &str = "127.0.0.1:8888";

/// The address of the testbed's `kubectl proxy`.
pub(crate) const PROXY: &str = "127.0.0.1:8001";

/// What a test needs of the testbed.
#[derive(Clone, Copy)]
pub enum Needs {
    /// Only its private files and network.
    NoCluster,
    /// The API server, the controllers and the scheduler, with no node.
    ControlPlane,
    /// The same, with these feature gates.
    ControlPlaneWith(&'static str),
    Node,
    /// A node, and these feature gates, as in `A=true,B=true`.
    Gates(&'static str),
}

/// Runs this same test or benchmark again inside a fresh cluster, and there runs `body`.
pub fn in_cluster(body: impl FnOnce()) {
    in_testbed(Needs::Node, body);
}

/// Does the same with only those parts of a cluster that `body` needs.
pub fn in_testbed(needs: Needs, body: impl FnOnce()) {
    if env::var_os("TESTBED").is_some() {
        return body();
    }
    let mut command = Command::new(repository().join("tests/testbed"));
    command.current_dir(repository()).arg("run").arg(env::current_exe().unwrap());
    match needs {
        Needs::NoCluster => command.env("TESTBED_PARTS", "none"),
        Needs::ControlPlane => command.env("TESTBED_PARTS", "control-plane"),
        Needs::ControlPlaneWith(gates) => {
            command.env("TESTBED_PARTS", "control-plane").env("TESTBED_FEATURE_GATES", gates)
        }
        Needs::Node => command.env("TESTBED_PARTS", "all"),
        Needs::Gates(gates) => command.env("TESTBED_PARTS", "all").env("TESTBED_FEATURE_GATES", gates),
    };
    match std::thread::current().name().filter(|name| *name != "main") {
        Some(test) => {
            let logs =
                env::var_os("TESTBED_LOGS").map_or(repository().join("target/testbed-logs"), PathBuf::from);
            let logs = logs.join(test.trim_end_matches("::test").replace("::", "."));
            println!("the cluster's logs are in {}", logs.display());
            command.env("TESTBED_LOGS", logs);
            let start = Instant::now();
            let output = succeeds(command.args(["--ignored", "--show-output", "--exact", test]));
            println!("{output}{test} took {:.0?} with its cluster", start.elapsed());
            assert!(output.contains("1 passed"));
        }
        None => assert!(command.status().unwrap().success()),
    }
}

/// Chooses a test's size: the second under `tests/cluster/run --full`, and otherwise the first.
pub fn quick_or_full<T>(quick: T, full: T) -> T {
    if env::var_os("LINKMAP_FULL").is_some() { full } else { quick }
}

/// Returns a path that is removed with the cluster.
pub fn scratch(name: &str) -> PathBuf {
    Path::new(&env::var_os("TESTBED_STATE").unwrap()).join(name)
}

/// Returns the log of one of the cluster's programs, such as `kubelet`.
pub fn log_of(program: &str) -> String {
    read(Path::new(&env::var_os("TESTBED_LOGS").unwrap()).join(format!("{program}.log")))
}

#[track_caller]
pub fn sh(script: &str) -> String {
    succeeds(Command::new("bash").args(["-euo", "pipefail", "-c", script]).current_dir(repository()))
}

#[track_caller]
pub fn object(name: &str) -> Value {
    serde_json::from_str(&sh(&format!("kubectl get {name} -o json"))).unwrap()
}

/// Reads a path of the API. It takes far less CPU time than kubectl, so use it for what is polled often.
#[track_caller]
pub fn api_text(path: &str) -> String {
    let (status, body) = get(PROXY, path);
    assert_eq!(status, 200, "{path}: {body}");
    body
}

#[track_caller]
pub fn api(path: &str) -> Value {
    serde_json::from_str(&api_text(path)).unwrap()
}

/// Sends an object to a path of the API, and returns the answer.
#[track_caller]
pub fn call(method: &str, path: &str, object: &Value) -> Value {
    let (status, body) = crate::http::request(PROXY, method, path, &object.to_string()).unwrap();
    assert!((200..300).contains(&status), "{method} {path}: {body}");
    serde_json::from_str(&body).unwrap()
}

/// Returns the Node of the real kubelet.
#[track_caller]
pub fn real_node() -> Value {
    api(&format!("/api/v1/nodes/{NODE}"))
}

#[track_caller]
pub fn create(objects: impl IntoIterator<Item = Value>) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects.into_iter().collect::<Value>()});
    let mut kubectl = Command::new("kubectl");
    let mut child = kubectl
        .args(["create", "--validate=false", "-f-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(list.to_string().as_bytes()).unwrap();
    assert!(child.wait().unwrap().success());
}

/// Makes a container that logs its environment, and then waits to be stopped.
pub fn container(name: &str, resource: &str, size: u32) -> Value {
    let command = ["sh", "-c", "env; echo READY=1; trap exit TERM; sleep 86400 & wait"];
    json!({"name": name, "image": BUSYBOX, "command": command, "resources": {"limits": {resource: size}}})
}

pub fn pod(name: &str, resource: &str, size: u32) -> Value {
    let spec = json!({"containers": [container("main", resource, size)], "terminationGracePeriodSeconds": 1});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

pub fn fake_node(name: &str, resource: &str, count: u32) -> Value {
    let room = json!({"cpu": "64", "memory": "512Gi", "pods": "110", resource: count.to_string()});
    let status =
        json!({"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]});
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status})
}

#[derive(Clone)]
pub struct Pod(pub Value);

impl std::fmt::Debug for Pod {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "{} {} on {:?}: {} {}",
            self.name(),
            self.phase(),
            self.node(),
            self.message(),
            self.0["metadata"]["annotations"]
        )
    }
}

impl Pod {
    #[track_caller]
    pub fn get(name: &str) -> Self {
        Self::get_in("default", name)
    }

    #[track_caller]
    pub fn get_in(namespace: &str, name: &str) -> Self {
        Self(api(&format!("/api/v1/namespaces/{namespace}/pods/{name}")))
    }

    pub fn all() -> Vec<Self> {
        api("/api/v1/namespaces/default/pods")["items"]
            .as_array()
            .unwrap()
            .iter()
            .cloned()
            .map(Self)
            .collect()
    }

    #[track_caller]
    pub fn wait_for(name: &str, phase: &str) -> Self {
        wait_for(|| Self::get(name), |pod| pod.phase() == phase)
    }

    pub fn text(&self, pointer: &str) -> &str {
        self.0.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    pub fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    pub fn phase(&self) -> &str {
        self.text("/status/phase")
    }

    pub fn node(&self) -> &str {
        self.text("/spec/nodeName")
    }

    /// Returns the kubelet's reason for rejecting it, or the scheduler's for not placing it.
    pub fn message(&self) -> String {
        [self.text("/status/message"), self.text("/status/conditions/0/message")].concat()
    }

    pub fn annotation(&self, key: &str) -> &str {
        self.0["metadata"]["annotations"][key].as_str().unwrap_or_default()
    }

    /// Returns what the container itself saw, from its log.
    #[track_caller]
    pub fn env(&self, container: &str) -> BTreeMap<String, String> {
        let log = format!("/var/log/pods/default_{}_{}/{container}/0.log", self.name(), self.uid());
        let text = crate::wait_for_text(log, "READY=1");
        let variables = text.lines().filter_map(|line| line.splitn(4, ' ').nth(3)?.split_once('='));
        variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    /// Asserts that it is still the same container, and running.
    #[track_caller]
    pub fn assert_undisturbed(&self) {
        let (now, id) = (Self::get(self.name()), "/status/containerStatuses/0/containerID");
        assert_eq!((now.phase(), now.text(id)), ("Running", self.text(id)), "{now:?}");
    }
}

/// Waits until `is_done` holds for all pods. Starting dozens takes a while, so only a standstill fails.
#[track_caller]
pub fn wait_for_pods(is_done: impl Fn(&Pod) -> bool) -> Vec<Pod> {
    let waiting = || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        Pod::all().into_iter().filter(|pod| !is_done(pod)).collect::<Vec<_>>()
    };
    let mut left = waiting().len();
    while left > 0 {
        left = wait_for(waiting, |now| now.len() < left).len();
    }
    Pod::all()
}

#[track_caller]
pub fn wait_for_allocatable(resource: &str, count: u32) {
    wait_for(
        || real_node()["status"]["allocatable"][resource].clone(),
        // The API server writes 1000 as 1k.
        |now| now.as_str().is_some_and(|now| now.replace('k', "000") == count.to_string()),
    );
}

/// Returns each pod's UID with the ids that it holds, from the kubelet's checkpoint.
pub fn holdings() -> BTreeMap<String, Vec<String>> {
    let mut held = BTreeMap::<_, Vec<_>>::new();
    for entry in read_json(format!("{PLUGINS}/kubelet_internal_checkpoint"))["Data"]["PodDeviceEntries"]
        .as_array()
        .into_iter()
        .flatten()
    {
        let ids = entry["DeviceIDs"].as_object().unwrap().values().flat_map(|ids| ids.as_array().unwrap());
        let of_pod = held.entry(entry["PodUID"].as_str().unwrap().to_owned()).or_default();
        of_pod.extend(ids.map(|id| id.as_str().unwrap().to_owned()));
        of_pod.sort();
        of_pod.dedup();
    }
    held
}

/// Writes a topology file of cards gpu0, gpu1... in linked pairs, and gives the start of a rule for it.
pub fn cards(name: &str, count: u32, gib: u32) -> String {
    let devices: Value =
        (0..count).map(|card| json!({"id": format!("gpu{card}"), "memory_mib": gib << 10})).collect();
    let links: Value = (0..count / 2)
        .map(|pair| json!({"a": format!("gpu{}", 2 * pair), "b": format!("gpu{}", 2 * pair + 1)}))
        .collect();
    let file = scratch(&name.replace('/', "-"));
    write(&file, json!({"version": 1, "devices": devices, "links": links}).to_string());
    format!("source: file, name: {name}, file: {}", file.display())
}

/// Makes the plugin's command for these rules, each in YAML's flow style.
pub fn plugin(rules: &[&str]) -> Command {
    write(scratch("config.yaml"), format!("resources: [{{{}}}]", rules.join("}, {")));
    let mut command = Command::new(program("linkmap-plugin"));
    command.arg("--config").arg(scratch("config.yaml"));
    command
}

/// Returns once it is ready.
pub fn manager(args: &[&str]) -> Process {
    manager_through(&scratch("kubeconfig"), args)
}

pub fn manager_through(kubeconfig: &Path, args: &[&str]) -> Process {
    let health = crate::http::free_address();
    let manager = Process::start(
        Command::new(program("linkmap-manager"))
            .env("KUBECONFIG", kubeconfig)
            .args(["--listen", &health])
            .args(args),
    );
    wait_until(|| get(&health, "/readyz").0 == 200);
    manager
}

/// Restarts the cluster's own scheduler with these top-level settings.
pub fn configure_scheduler(mut settings: Value) {
    settings["apiVersion"] = "kubescheduler.config.k8s.io/v1".into();
    settings["kind"] = "KubeSchedulerConfiguration".into();
    settings["leaderElection"] = json!({"leaderElect": false});
    settings["clientConnection"]["kubeconfig"] = env::var("KUBECONFIG").unwrap().into();
    write(scratch("scheduler.json"), settings.to_string());
    sh("$TESTBED restart-scheduler $TESTBED_STATE/scheduler.json");
}

pub fn extenders(sends_names: bool) -> Value {
    json!([{
        "urlPrefix": format!("http://{EXTENDER}"), "filterVerb": "filter", "prioritizeVerb": "prioritize", "bindVerb": "bind",
        "preemptVerb": "preempt", "weight": 10, "nodeCacheCapable": sends_names, "httpTimeout": "30s",
    }])
}

/// Returns once the new kubelet has every running plugin's resource again.
pub fn restart_kubelet(plugin: &Process) {
    let registrations = || plugin.log().matches(" registered ").count();
    let before = registrations();
    sh("$TESTBED restart-kubelet");
    wait_until(|| registrations() > before);
}

/// Provides a kubeconfig that reaches the API server through a relay, which the test can start and kill.
pub struct Relay;

impl Relay {
    pub fn kubeconfig() -> PathBuf {
        write(
            scratch("relayed"),
            read(scratch("kubeconfig")).replace(&format!("{NODE_IP}:6443"), "127.0.0.1:6444"),
        );
        scratch("relayed")
    }

    pub fn start() {
        sh(&format!(
            "setsid busybox nc -ll -p 6444 -e busybox nc {NODE_IP} 6443 >/dev/null 2>&1 & echo $! >$TESTBED_STATE/relay.pid"
        ));
    }

    pub fn signal(name: &str) {
        sh(&format!("kill -{name} -- -$(<$TESTBED_STATE/relay.pid)"));
    }
}

/// Freezes the API server while `meanwhile` runs.
pub fn while_api_is_paused(meanwhile: impl FnOnce()) {
    sh("kill -STOP $(<$TESTBED_STATE/kube-apiserver.pid)");
    meanwhile();
    sh("kill -CONT $(<$TESTBED_STATE/kube-apiserver.pid)");
}

/// Gives the pod an init container with the same devices. A kubelet that starts checks the health of those.
pub fn with_init_container(mut pod: Value) -> Value {
    let resources = &pod["spec"]["containers"][0]["resources"];
    let init = json!({"name": "init", "image": BUSYBOX, "command": ["true"], "resources": resources});
    pod["spec"]["initContainers"] = json!([init]);
    pod
}

/// Ends the pod's first container, and returns once the next one runs.
#[track_caller]
pub fn restart_container(name: &str) {
    let status = || Pod::get(name).0["status"]["containerStatuses"][0].take();
    let before = status()["containerID"].take();
    sh(&format!("kubectl exec {name} -- kill 1 || true"));
    wait_for(status, |now| now["containerID"] != before && now["state"]["running"].is_object());
}
