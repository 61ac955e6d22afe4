//! Finds linkmap's containers on a node, and runs commands in them.

use anyhow::{Result, anyhow, bail};
use itertools::Itertools;
use serde_json::Value;

use crate::{
    kubectl::{Failure, Kubectl, List, with_remedy},
    output::tell,
};

const OURS: &str = "app.kubernetes.io/name=linkmap,app.kubernetes.io/component in (plugin,sidecar)";
/// The manual installs the chart here.
const USUAL_NAMESPACE: &str = "linkmap";
/// The programs exit with this code for a command or flag that they lack.
const USAGE_ERROR: i32 = 2;
/// From this code on, a signal has ended the program.
const KILLED: i32 = 128;

/// Lists the containers that any release or node group has on one node. Those most likely to answer come first.
pub struct NodePods {
    pub node: String,
    pub containers: Vec<Container>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Plugin,
    Sidecar,
}

/// One container of one of linkmap's pods.
pub struct Container {
    pub program: Program,
    pub namespace: String,
    pub pod: String,
    pub name: String,
    pub image: String,
    pub is_ready: bool,
    pub restarts: u64,
    /// Says why it does not run, if so.
    pub outage: Option<String>,
    is_terminating: bool,
    has_api_access: bool,
}

impl NodePods {
    /// Looks in the given namespace, or else in all that the user may see. It fails if it finds no pod.
    pub fn find(kubectl: &Kubectl, namespace: Option<&str>, node: &str) -> Result<Self> {
        let list = |namespace: Option<&str>| {
            let path =
                namespace.map_or("/api/v1/pods".into(), |name| format!("/api/v1/namespaces/{name}/pods"));
            let query = [("labelSelector", OURS), ("fieldSelector", &format!("spec.nodeName={node}"))];
            kubectl
                .get::<List<Value>>(&path, &query)
                .map(|list| list.items.iter().flat_map(containers_of).collect_vec())
        };
        let is_forbidden =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Failure::Forbidden(_)));
        let (searched, found) = match list(namespace) {
            Err(error) if namespace.is_none() && is_forbidden(&error) => {
                (Some(USUAL_NAMESPACE), list(Some(USUAL_NAMESPACE)))
            }
            found => (namespace, found),
        };
        let right = "list pods in linkmap's namespace, and name that with -n unless it is linkmap";
        let mut containers = found.map_err(|error| with_remedy(error, right))?;
        if containers.is_empty() {
            return Err(explain_absence(kubectl, searched, node));
        }
        containers.sort_by_key(|one| {
            (one.outage.is_some(), one.is_terminating, !one.has_api_access, !one.is_ready)
        });
        Ok(Self { node: node.into(), containers })
    }

    pub fn of(&self, program: Program) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(move |container| container.program == program)
    }

    /// Returns a running plugin, and warns of those that are down. Any will do, since it asks the node's other plugins.
    pub fn plugin(&self) -> Result<&Container> {
        let Some(best) = self.of(Program::Plugin).next() else {
            bail!(
                "{} has only linkmap's sidecar, which knows no holders or cordons\n\
                 Set the chart value plugin.enabled=true, with `api: none` in the rule to keep the vendor's plugin.",
                self.node
            );
        };
        best.check_running()?;
        for down in self.of(Program::Plugin).filter(|other| !other.is_terminating) {
            if let Err(error) = down.check_running() {
                tell(&format!("warning: the cards of one plugin are missing: {error}"));
            }
        }
        Ok(best)
    }

    /// Returns a container that runs, and if possible a plugin.
    pub fn plugin_or_sidecar(&self) -> Result<&Container> {
        let best =
            self.containers.iter().min_by_key(|one| (one.outage.is_some(), one.program != Program::Plugin));
        let best = best.ok_or_else(|| anyhow!("linkmap has no pod on {}", self.node))?;
        best.check_running().map(|()| best)
    }
}

fn explain_absence(kubectl: &Kubectl, namespace: Option<&str>, node: &str) -> anyhow::Error {
    let found = kubectl.get::<Value>(&format!("/api/v1/nodes/{node}"), &[]);
    if found.as_ref().is_err_and(|error| matches!(error.downcast_ref(), Some(Failure::NotFound(_)))) {
        return anyhow!("the cluster has no node {node}\n`kubectl get nodes` lists the names.");
    }
    let place = namespace.map(|name| format!(" in the namespace {name}")).unwrap_or_default();
    let checks = [
        found.is_err().then_some("the node's name"),
        namespace.map(|_| "the namespace, which -n sets"),
        Some("that the chart is installed, and that its nodeSelector, affinity and tolerations fit the node"),
    ];
    anyhow!("linkmap has no pod on {node}{place}\nCheck {}.", checks.iter().flatten().join("; "))
}

/// Describes a pod's containers, unless it only has linkmap's labels.
fn containers_of(pod: &Value) -> Vec<Container> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let items = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let (metadata, spec, status) = (&pod["metadata"], &pod["spec"], &pod["status"]);
    // Any tenant can copy the labels, and could then fake a cordon. Pod Security keeps them from the host's files.
    if !items(&spec["volumes"]).iter().any(|volume| volume["hostPath"].is_object()) {
        return Vec::new();
    }
    let is_plugin = metadata["labels"]["app.kubernetes.io/component"] == "plugin";
    let (program, binary) =
        if is_plugin { (Program::Plugin, "/linkmap-plugin") } else { (Program::Sidecar, "/linkmap-sidecar") };
    let describe = |container: &Value| {
        let statuses = items(&status["containerStatuses"]);
        let now = statuses.into_iter().find(|now| now["name"] == container["name"]).unwrap_or_default();
        let causes = [
            &now["state"]["waiting"]["reason"],
            &now["state"]["terminated"]["reason"],
            &now["state"]["terminated"]["message"],
            &now["lastState"]["terminated"]["message"],
            &status["reason"],
        ];
        let cause = causes.into_iter().filter_map(Value::as_str).map(str::trim).unique().join(": ");
        let cause = if cause.is_empty() { text(&status["phase"]) } else { cause };
        Container {
            program,
            namespace: text(&metadata["namespace"]),
            pod: text(&metadata["name"]),
            name: text(&container["name"]),
            image: text(&container["image"]),
            is_ready: now["ready"] == true,
            restarts: now["restartCount"].as_u64().unwrap_or(0),
            outage: (!now["state"]["running"].is_object()).then_some(cause),
            is_terminating: !metadata["deletionTimestamp"].is_null(),
            has_api_access: spec["automountServiceAccountToken"] != false,
        }
    };
    // A service mesh may have added a container of its own.
    let is_ours = |container: &&Value| text(&container["command"][0]).ends_with(binary);
    items(&spec["containers"]).iter().filter(is_ours).map(describe).collect()
}

impl Container {
    pub fn check_running(&self) -> Result<()> {
        let Self { namespace, pod, outage: Some(cause), .. } = self else { return Ok(()) };
        bail!(
            "the pod {namespace}/{pod} is not running: {}\nSee `kubectl -n {namespace} describe pod {pod}` and its log.",
            cause.replace('\n', " ")
        )
    }

    /// Runs one of the image's programs in the container, and returns what it prints.
    pub fn run(&self, kubectl: &Kubectl, program: Program, words: &[&str]) -> Result<String> {
        let Self { namespace, pod, name, image, .. } = self;
        let program = match program {
            Program::Plugin => "linkmap-plugin",
            Program::Sidecar => "linkmap-sidecar",
        };
        let exec = ["exec", "-n", namespace, pod, "-c", name, "--stdin=false", "--tty=false", "--", program];
        kubectl.run(&[&exec[..], &["--log-format=json"], words].concat()).map_err(|error| match error.downcast_ref() {
            Some(Failure::Program { code: USAGE_ERROR, message }) => anyhow!(
                "{program} in the pod {namespace}/{pod} refuses the command: {}\nUpgrade its image, {image}, to {}.",
                message.trim_start_matches("error: "),
                env!("CARGO_PKG_VERSION")
            ),
            Some(Failure::Program { code: code @ KILLED.., .. }) => anyhow!(
                "{program} was killed in the pod {namespace}/{pod}, with the exit code {code}\n\
                 Try again. If it recurs, see whether the pod restarts, or needs a higher memory limit."
            ),
            Some(Failure::Other(cause)) if cause.contains("Unauthorized") || cause.contains("Forbidden") => anyhow!(
                "cannot reach the pod {namespace}/{pod}: {cause}\nCheck your login, and that `kubectl exec` works in this cluster."
            ),
            Some(Failure::Other(cause) | Failure::NotFound(cause)) => anyhow!(
                "cannot reach the pod {namespace}/{pod}: {cause}\nCheck that its node is Ready, and try again."
            ),
            _ => with_remedy(error, &format!("get pods and create pods/exec in the namespace {namespace}")),
        })
    }
}
