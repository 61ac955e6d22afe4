use super::*;
use crate::testing;

#[tokio::test]
async fn preparing_and_releasing_twice_is_the_same_as_once() {
    let root = tempfile::tempdir().unwrap();
    linkmap_tests::write(root.path().join("usr/local/vgpu/libvgpu.so"), "");
    let preparer = Preparer { host: Host::new(root.path()).unwrap(), pods: watch::channel(Arc::default()).1 };
    let resource =
        Arc::new(testing::resource(&testing::rule("a.b/c", "share: {memory: 1Gi, limit: hami}"), &["0"]));
    let prepare = async |id| {
        let selection = Selection {
            resource: resource.clone(),
            devices: resource.devices.clone(),
            functions: Vec::new(),
            units: vec![2],
        };
        preparer.prepare(selection, ContainerIdentity { id, pod: None }).await.unwrap()
    };
    let directories = || share_directories(&preparer.host, hami::CONTAINERS).unwrap();

    assert_eq!(prepare(1).await, prepare(1).await);
    assert_ne!(prepare(1).await, prepare(2).await);
    let [_, second] = directories().try_into().unwrap();
    for _ in 0..2 {
        release_containers(&preparer.host, |id| id == 1).unwrap();
        assert_eq!(directories(), [second.as_str()]);
    }
}
