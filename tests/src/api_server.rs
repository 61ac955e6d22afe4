//! Stands in for the API server, with the calls on pods, nodes, workloads, disruption budgets, claims, slices and events that linkmap makes. It can also misbehave.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    sync::{Arc, Condvar, Mutex, MutexGuard},
    thread,
};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

/// Serves objects that are named by their paths, such as `nodes/n` or `pods/p`. Every pod is in `default`.
pub struct ApiServer {
    shared: Arc<Shared>,
    kubeconfig: NamedTempFile,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    objects: BTreeMap<String, Value>,
    /// Lists each write with the object before and after it. Their number is the resource version.
    history: Vec<(String, Value, Value)>,
    /// Lists each request as in `PATCH pods/p`, with its body.
    requests: Vec<(String, Value)>,
    refusals: HashMap<String, u16>,
    are_watches_held: bool,
    /// A watch that began at an earlier version has expired.
    oldest_version: usize,
    /// Counts the times that every watch was broken off.
    breaks: usize,
    lists: usize,
    /// The 34 of version 1.34, and whether a slice keeps the fields that need a feature gate.
    cluster: Option<(u32, bool)>,
}

/// Writes a kubeconfig for a server that speaks plain HTTP at this address.
pub fn kubeconfig(address: &str) -> NamedTempFile {
    let config = json!({
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{address}")}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    file
}

impl ApiServer {
    pub fn start() -> Self {
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Shared>::default());
        let server = Self {
            shared: shared.clone(),
            kubeconfig: kubeconfig(&listener.local_addr().unwrap().to_string()),
        };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || shared.answer(stream));
            }
        });
        server
    }

    /// Returns the variable that points a program at this server.
    pub fn env(&self) -> [(&'static str, &Path); 1] {
        [("KUBECONFIG", self.kubeconfig.path())]
    }

    /// Creates or changes an object by a merge patch. `null` deletes it. Its UID is its name.
    pub fn apply(&self, path: &str, patch: Value) {
        self.change(|state| state.write(path, &patch));
    }

    pub fn get(&self, path: &str) -> Value {
        self.shared.state().objects.get(path).cloned().unwrap_or_default()
    }

    /// Returns the body of each request so far that is like `PATCH pods/p`, or `POST pods/p/binding`.
    pub fn requests(&self, like: &str) -> Vec<Value> {
        let state = self.shared.state();
        state.requests.iter().filter(|(request, _)| request == like).map(|(_, body)| body.clone()).collect()
    }

    /// Answers such requests with this status from now on, or serves them again.
    pub fn refuse(&self, like: &str, status: Option<u16>) {
        self.change(|state| match status {
            Some(status) => state.refusals.insert(like.into(), status),
            None => state.refusals.remove(like),
        });
    }

    /// Sets its minor version, and whether it has DRA's feature gates on. It starts as 1.34 without them.
    pub fn set_cluster(&self, minor: u32, has_gates: bool) {
        self.change(|state| state.cluster = Some((minor, has_gates)));
    }

    /// Keeps events back from every watch, or lets them catch up.
    pub fn hold_watches(&self, are_held: bool) {
        self.change(|state| state.are_watches_held = are_held);
    }

    /// Ends every watch as the API server does when it no longer has their version.
    pub fn expire_watches(&self) {
        self.change(|state| {
            state.history.push(Default::default());
            state.oldest_version = state.history.len();
        });
    }

    /// Ends every watch with a server error.
    pub fn break_watches(&self) {
        self.change(|state| state.breaks += 1);
    }

    /// Counts the lists that were served, as opposed to watches.
    pub fn lists(&self) -> usize {
        self.shared.state().lists
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) {
        change(&mut self.shared.state());
        self.shared.changed.notify_all();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn answer(&self, mut stream: TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(stream.try_clone()?);
        let head: Vec<_> =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
        let Some((method, target)) = head.first().and_then(|line| line.rsplit_once(' ')?.0.split_once(' '))
        else {
            return Ok(());
        };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = path
            .trim_start_matches("/api/v1/")
            .trim_start_matches("/apis/apps/v1/")
            .trim_start_matches("/apis/policy/v1/")
            .trim_start_matches("/apis/resource.k8s.io/v1/")
            .trim_start_matches("namespaces/default/");
        let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let selector = query.get("fieldSelector").map_or("", String::as_str);

        let mut state = self.state();
        let (status, reply) = state.serve(method, path, selector, body);
        self.changed.notify_all();
        write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n")?;
        state.lists += usize::from(status == 200 && query.contains_key("limit"));
        if status != 200 || !query.contains_key("watch") {
            return write!(stream, "{reply}");
        }
        let first_version = query["resourceVersion"].parse().unwrap();
        let (mut sent, breaks) = (first_version, state.breaks);
        while first_version >= state.oldest_version {
            if state.breaks > breaks {
                return writeln!(
                    stream,
                    "{}",
                    json!({"type": "ERROR", "object": failure(500, "broken off").1})
                );
            }
            let end = if state.are_watches_held { sent } else { state.history.len() };
            for ((_, before, after), version) in state.history[sent..end]
                .iter()
                .zip(sent + 1..)
                .filter(|(write, _)| is_of_kind(&write.0, path))
            {
                let (kind, object) = match (is_selected(before, selector), is_selected(after, selector)) {
                    (false, false) => continue,
                    (false, true) => ("ADDED", after),
                    (true, true) => ("MODIFIED", after),
                    (true, false) => ("DELETED", before),
                };
                let mut object = object.clone();
                object["metadata"]["resourceVersion"] = version.to_string().into();
                writeln!(stream, "{}", json!({"type": kind, "object": object}))?;
            }
            (sent, state) = (end, self.changed.wait(state).unwrap());
        }
        writeln!(stream, "{}", json!({"type": "ERROR", "object": failure(410, "too old resource version").1}))
    }
}

impl State {
    fn serve(&mut self, method: &str, path: &str, selector: &str, mut body: Value) -> (u16, Value) {
        let request = format!("{method} {path}");
        self.requests.push((request.clone(), body.clone()));
        if let Some(&status) = self.refusals.get(&request) {
            return failure(status, "refused by the test");
        }
        let (minor, has_gates) = self.cluster.unwrap_or((34, false));
        for device in body
            .pointer_mut("/spec/devices")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .filter(|_| !has_gates)
        {
            json_patch::merge(device, &json!({"taints": null, "allowMultipleAllocations": null}));
        }
        if ["POST resourceslices", "POST events"].contains(&&*request) {
            // Only dry runs leave the name to the server.
            let Some(name) = body["metadata"]["name"].as_str() else { return (201, body) };
            let path = format!("{path}/{name}");
            if self.objects.contains_key(&path) {
                return failure(409, "it already exists");
            }
            self.write(&path, &body);
            return (201, self.objects[&path].clone());
        }
        if ["pods", "nodes", "poddisruptionbudgets", "resourceslices"].contains(&path) {
            let listed = self
                .objects
                .iter()
                .filter(|(stored, object)| is_of_kind(stored, path) && is_selected(object, selector));
            let items: Value = listed.map(|(_, object)| object.clone()).collect();
            return (
                200,
                json!({"metadata": {"resourceVersion": self.history.len().to_string()}, "items": items}),
            );
        }
        if path == "/version" {
            let fields = "gitVersion gitCommit gitTreeState buildDate goVersion compiler platform";
            let mut version: Value = fields.split(' ').map(|field| (field, "")).collect();
            (version["major"], version["minor"]) = ("1".into(), format!("{minor}+").into());
            return (200, version);
        }
        let path = path.trim_end_matches("/binding").trim_end_matches("/status");
        let Some(object) = self.objects.get(path) else { return failure(404, "not found") };
        let is_stale =
            |key: &str| body["metadata"].get(key).is_some_and(|stated| *stated != object["metadata"][key]);
        match method {
            "GET" => {}
            _ if is_stale("resourceVersion") || is_stale("uid") => {
                return failure(409, "the object has been modified");
            }
            "PATCH" => self.write(path, &body),
            _ if object["spec"]["nodeName"].is_string() => {
                return failure(409, "the pod is already assigned to a node");
            }
            _ => self.write(path, &json!({"spec": {"nodeName": body["target"]["name"]}})),
        }
        (200, self.objects[path].clone())
    }

    fn write(&mut self, path: &str, patch: &Value) {
        let before = self.objects.remove(path).unwrap_or_default();
        let mut after = before.clone();
        json_patch::merge(&mut after, patch);
        if !after.is_null() {
            let (name, version) = (path.split_once('/').unwrap().1, (self.history.len() + 1).to_string());
            let metadata =
                json!({"name": name, "namespace": "default", "uid": name, "resourceVersion": version});
            json_patch::merge(&mut after, &json!({"metadata": metadata}));
            self.objects.insert(path.into(), after.clone());
        }
        self.history.push((path.into(), before, after));
    }
}

fn is_of_kind(path: &str, plural: &str) -> bool {
    path.split('/').next() == Some(plural)
}

fn is_selected(object: &Value, selector: &str) -> bool {
    let holds = |term: &str| {
        let (field, value) = term.split_once('=').unwrap();
        let actual = object.pointer(&format!("/{}", field.trim_end_matches('!').replace('.', "/")));
        actual.is_some_and(|actual| actual == value) != field.ends_with('!')
    };
    !object.is_null() && selector.split_terminator(',').all(holds)
}

fn failure(code: u16, message: &str) -> (u16, Value) {
    (code, json!({"kind": "Status", "status": "Failure", "code": code, "reason": "Test", "message": message}))
}
