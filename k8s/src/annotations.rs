//! Names the pod annotations by which a scheduler and the plugin talk.

/// This is the prefix of linkmap-manager's annotations.
pub const LINKMAP: &str = "linkmap";

// These three follow a prefix and a slash.
pub const CARDS: &str = "gpu-uuid";
pub const ASSUME_TIME: &str = "gpu-assume-time";
pub const ASSIGNED: &str = "gpu-assigned";

pub const LINKS: &str = "linkmap/links";
/// The node on which the manager has reserved cards for a pod, before the pod is bound.
pub const NODE: &str = "linkmap/gpu-node";
pub const PORT: &str = "linkmap/gpu-port";
pub const VCUDA_READY: &str = "doslab.io/vcuda";
pub const TIME_REQUEST: &str = "kubeshare/gpu_request";
pub const TIME_LIMIT: &str = "kubeshare/gpu_limit";
pub const TIME_MEMORY: &str = "kubeshare/gpu_mem";

pub fn key(prefix: &str, name: &str) -> String {
    format!("{prefix}/{name}")
}

/// Says whether linkmap uses an annotation. The others can be large, and are not kept in memory.
pub(crate) fn is_relevant(key: &str) -> bool {
    [LINKS, NODE, PORT, VCUDA_READY, TIME_REQUEST, TIME_LIMIT, TIME_MEMORY].contains(&key)
        || key.split_once('/').is_some_and(|(_, name)| [CARDS, ASSUME_TIME, ASSIGNED].contains(&name))
}
