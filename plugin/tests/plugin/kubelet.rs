//! A stand-in for the kubelet's device manager, driven from plain threads.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use itertools::Itertools;
use linkmap_plugin::kubelet::proto::{
    connect,
    v1beta1::{
        device_plugin_client::DevicePluginClient,
        registration_server::{Registration, RegistrationServer},
        *,
    },
};
use linkmap_tests::wait_for;
use tokio::{net::UnixListener, runtime::Handle, task::AbortHandle};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Channel};

#[derive(Default)]
struct Plugin {
    client: Option<DevicePluginClient<Channel>>,
    stream: Option<AbortHandle>,
    endpoints: Vec<String>,
    lists: Vec<ListAndWatchResponse>,
}

#[derive(Clone)]
pub struct Kubelet {
    directory: PathBuf,
    pub runtime: Handle,
    plugins: Arc<Mutex<HashMap<String, Plugin>>>,
    server: Arc<Mutex<Option<AbortHandle>>>,
}

#[tonic::async_trait]
impl Registration for Kubelet {
    /// Like the real one, it calls back before it answers, and the newest registration wins.
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let RegisterRequest { version, endpoint, resource_name: name, .. } = request.into_inner();
        assert_eq!(version, "v1beta1");
        let channel = connect(&self.directory.join(&endpoint))
            .await
            .map_err(|error| Status::unknown(error.to_string()))?;
        let mut client = DevicePluginClient::new(channel);
        assert!(
            client.get_device_plugin_options(Empty {}).await?.into_inner().get_preferred_allocation_available
        );

        let (plugins, key, mut watcher) = (self.plugins.clone(), name.clone(), client.clone());
        let stream = tokio::spawn(async move {
            let Ok(mut lists) = watcher.list_and_watch(Empty {}).await.map(Response::into_inner) else {
                return;
            };
            while let Ok(Some(list)) = lists.message().await {
                plugins.lock().unwrap().get_mut(&key).unwrap().lists.push(list);
            }
        });
        let mut plugins = self.plugins.lock().unwrap();
        let plugin = plugins.entry(name).or_default();
        (plugin.client, plugin.stream) = (Some(client), Some(stream.abort_handle()));
        plugin.endpoints.push(endpoint);
        Ok(Response::new(Empty {}))
    }
}

pub fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

impl Kubelet {
    pub fn start(directory: PathBuf) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let kubelet = Self {
            directory,
            runtime: runtime.handle().clone(),
            plugins: Arc::default(),
            server: Arc::default(),
        };
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        kubelet.restart();
        kubelet
    }

    /// Leaves its socket behind.
    pub fn stop(&self) {
        self.server.lock().unwrap().take().inspect(|server| server.abort());
        self.names().iter().for_each(|name| self.drop_stream(name));
    }

    pub fn restart(&self) {
        self.stop();
        std::fs::create_dir_all(&self.directory).unwrap();
        self.wipe("");
        let _entered = self.runtime.enter();
        let incoming =
            UnixListenerStream::new(UnixListener::bind(self.directory.join("kubelet.sock")).unwrap());
        let serve = tonic::transport::Server::builder()
            .serve_with_incoming(RegistrationServer::new(self.clone()), incoming);
        *self.server.lock().unwrap() = Some(tokio::spawn(serve).abort_handle());
    }

    pub fn sockets(&self) -> Vec<String> {
        let names = std::fs::read_dir(&self.directory)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter(|name| name.ends_with(".sock")).sorted().collect()
    }

    pub fn wipe(&self, except: &str) {
        self.sockets()
            .iter()
            .filter(|name| *name != except)
            .for_each(|name| drop(std::fs::remove_file(self.directory.join(name))));
    }

    pub fn drop_stream(&self, resource: &str) {
        self.with(resource, |plugin| plugin.stream.take().inspect(|stream| stream.abort()));
    }

    pub fn names(&self) -> Vec<String> {
        self.plugins.lock().unwrap().keys().cloned().sorted().collect()
    }

    /// The socket of each registration so far.
    pub fn endpoints(&self, resource: &str) -> Vec<String> {
        self.with(resource, |plugin| plugin.endpoints.clone()).unwrap_or_default()
    }

    pub fn lists(&self, resource: &str) -> Vec<ListAndWatchResponse> {
        self.with(resource, |plugin| plugin.lists.clone()).unwrap_or_default()
    }

    /// The latest ids, sorted, with a `!` before each unhealthy one.
    pub fn devices(&self, resource: &str) -> String {
        let devices = self
            .lists(resource)
            .pop()
            .unwrap_or_default()
            .devices
            .into_iter()
            .sorted_by_key(|device| device.id.clone());
        devices
            .map(|device| format!("{}{}", if device.health == "Healthy" { "" } else { "!" }, device.id))
            .join(" ")
    }

    #[track_caller]
    pub fn expect(&self, resource: &str, devices: &str) {
        wait_for(|| self.devices(resource), |seen| seen == devices);
    }

    #[track_caller]
    pub fn wait_for_list(&self, resource: &str) -> ListAndWatchResponse {
        wait_for(|| self.lists(resource).pop(), Option::is_some).unwrap()
    }

    /// An empty `available` stands for every listed id. The answer is sorted.
    pub fn prefer(&self, resource: &str, available: &str, must: &str, size: i32) -> String {
        let all = self.wait_for_list(resource).devices.into_iter().rev().map(|device| device.id).collect();
        let request = ContainerPreferredAllocationRequest {
            available_device_ids: if available.is_empty() { all } else { words(available) },
            must_include_device_ids: words(must),
            allocation_size: size,
        };
        let reply = self.runtime.block_on(
            self.client(resource)
                .get_preferred_allocation(PreferredAllocationRequest { container_requests: vec![request] }),
        );
        reply.unwrap().into_inner().container_responses.remove(0).device_ids.iter().sorted().join(" ")
    }

    pub fn allocate(&self, resource: &str, ids: &str) -> Result<ContainerAllocateResponse, String> {
        self.wait_for_list(resource);
        let reply = self.runtime.block_on(self.client(resource).allocate(AllocateRequest {
            container_requests: vec![ContainerAllocateRequest { devices_ids: words(ids) }],
        }));
        reply
            .map(|reply| reply.into_inner().container_responses.remove(0))
            .map_err(|status| status.message().to_owned())
    }

    /// What a container gets, one item a line, sorted. A path that changes is shown as HOST>CONTAINER.
    #[track_caller]
    pub fn grant(&self, resource: &str, ids: &str) -> Vec<String> {
        let ContainerAllocateResponse { envs, mounts, devices, cdi_devices } =
            self.allocate(resource, ids).unwrap();
        let path = |host: &str, container: &str| {
            if host == container { host.to_owned() } else { format!("{host}>{container}") }
        };
        let envs = envs.iter().map(|(name, value)| format!("{name}={value}"));
        let nodes = devices
            .iter()
            .map(|node| format!("{}:{}", node.permissions, path(&node.host_path, &node.container_path)));
        let access = |read_only| if read_only { "mount-ro" } else { "mount-rw" };
        let mounts = mounts.iter().map(|mount| {
            format!("{}:{}", access(mount.read_only), path(&mount.host_path, &mount.container_path))
        });
        envs.chain(nodes)
            .chain(mounts)
            .chain(cdi_devices.iter().map(|cdi| format!("cdi:{}", cdi.name)))
            .sorted()
            .collect()
    }

    #[track_caller]
    pub fn expect_grant(&self, resource: &str, ids: &str, items: &str) {
        assert_eq!(self.grant(resource, ids), words(items).into_iter().sorted().collect_vec());
    }

    fn client(&self, resource: &str) -> DevicePluginClient<Channel> {
        self.with(resource, |plugin| plugin.client.clone()).flatten().unwrap()
    }

    fn with<T>(&self, resource: &str, look: impl FnOnce(&mut Plugin) -> T) -> Option<T> {
        self.plugins.lock().unwrap().get_mut(resource).map(look)
    }
}
