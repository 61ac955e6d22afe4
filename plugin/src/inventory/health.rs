//! Applies the rules of health that hold for every source.

use linkmap::{device::Device, host::Host, resource::Resource, scan::Scan};

/// Marks each device whose required node is missing as unhealthy, with a warning.
pub fn check_required_nodes(host: &Host, scan: &mut Scan) {
    for device in scan.resources.iter_mut().flat_map(|resource| &mut resource.devices) {
        let id = device.info.id.clone();
        let mut check = |device: &mut Device| {
            if let Some(node) = device.required_node.as_ref().filter(|node| !host.has(node)) {
                scan.warnings.push(format!("{id}: {node} is missing"));
                device.info.healthy = false;
            }
        };
        check(device);
        device.functions.iter_mut().for_each(check);
    }
}

/// Keeps each device of `before` that has gone, as unhealthy, and drops resources that never had one.
///
/// If it were just dropped, the kubelet would go on showing it as healthy to the pod that holds it.
pub fn keep_vanished(resources: &mut Vec<Resource>, before: &[Resource]) {
    for old in before {
        let at = resources.iter().position(|resource| resource.name == old.name).unwrap_or_else(|| {
            resources.push(Resource { devices: Vec::new(), ..old.clone() });
            resources.len() - 1
        });
        keep_vanished_devices(&mut resources[at].devices, &old.devices);
    }
    resources.retain(|resource| !resource.devices.is_empty());
}

fn keep_vanished_devices(devices: &mut Vec<Device>, before: &[Device]) {
    for old in before {
        if let Some(device) = devices.iter_mut().find(|device| device.info.id == old.info.id) {
            keep_vanished_devices(&mut device.functions, &old.functions);
        } else {
            let mut gone = old.clone();
            gone.info.healthy = false;
            devices.push(gone);
        }
    }
}
