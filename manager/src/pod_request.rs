//! Reads and checks what a pod asks for.

use linkmap::pick::share::pod::ResourceRequest;
use linkmap_k8s::{
    annotations::{TIME_LIMIT, TIME_MEMORY, TIME_REQUEST},
    pod::Pod,
};

/// This stands for all of a card's time. The protocol has six decimals.
pub const ALL_TIME: u32 = 1_000_000;

/// What a pod asks for.
#[derive(Debug)]
pub struct PodRequest<'a> {
    pub pod: &'a Pod,
    /// Lists each extended resource that it asks for, ours or not.
    pub resources: Vec<Requested<'a>>,
    pub requires_links: bool,
    pub time: Option<TimeShare>,
}

/// What a pod asks for of one resource.
#[derive(Debug)]
pub struct Requested<'a> {
    pub name: &'a str,
    pub units: u32,
    /// Describes the request to a node whose rule has `links: prefer`, and to one with `links: require`.
    pub by_rule: [ResourceRequest; 2],
}

/// A pod's guaranteed and greatest part of a card's time, in parts of `ALL_TIME`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeShare {
    pub request: u32,
    pub limit: u32,
    pub bytes: Option<u64>,
}

impl<'a> PodRequest<'a> {
    /// Reads a pod's request. The error is written for the pod's author.
    pub fn of(pod: &'a Pod) -> Result<Self, String> {
        let requires_links = pod.requires_links()?;
        let requested = |name| {
            let request = |links_each_container| ResourceRequest {
                containers: pod.container_requests(name).collect(),
                links_each_container,
                links_whole_pod: requires_links,
            };
            Requested { name, units: pod.units_of(name), by_rule: [false, true].map(request) }
        };
        let resources = pod.resources().into_iter().map(requested).collect();
        Ok(Self { pod, resources, requires_links, time: TimeShare::of(pod)? })
    }
}

impl TimeShare {
    /// A pod gets this if it states no time share, on a card where every pod needs one.
    pub const BEST_EFFORT: Self = Self { request: 0, limit: ALL_TIME, bytes: None };

    pub fn of(pod: &Pod) -> Result<Option<Self>, String> {
        if [TIME_REQUEST, TIME_LIMIT, TIME_MEMORY].iter().all(|key| pod.annotation(key).is_none()) {
            return Ok(None);
        }
        let fraction = |key| {
            let missing = || format!("a time share needs both {TIME_REQUEST} and {TIME_LIMIT}");
            let text = pod.annotation(key).ok_or_else(missing)?;
            let value = text.parse::<f64>().ok().filter(|value| (0.0..=1.0).contains(value));
            let value = value.ok_or(format!("{key} must be a number from 0 to 1, not {text:.40?}"))?;
            Ok::<_, String>((value * f64::from(ALL_TIME)).round() as u32)
        };
        let (request, limit) = (fraction(TIME_REQUEST)?, fraction(TIME_LIMIT)?);
        if limit == 0 || limit < request {
            return Err(format!("{TIME_LIMIT} must be above 0, and at least {TIME_REQUEST}"));
        }
        let bytes = pod.annotation(TIME_MEMORY).map(|text| {
            let bytes = linkmap::model::quantity::parse(text).filter(|&bytes| bytes > 0);
            bytes.ok_or(format!("{TIME_MEMORY} must be a number of bytes above 0, not {text:.40?}"))
        });
        Ok(Some(Self { request, limit, bytes: bytes.transpose()? }))
    }
}
