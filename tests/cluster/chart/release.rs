//! The files that deploy/release builds. Only `tests/cluster/run --full` has them.

use linkmap_tests::cluster::sh;

use super::image_root;

cluster_test!(the_releases_files_match_their_checksums_and_each_other, NoCluster);
fn the_releases_files_match_their_checksums_and_each_other() {
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(sh("cd target/dist; sha256sum --check SHA256SUMS").matches(": OK").count(), 4);
    sh("tar -xzf target/dist/*-linux-*.tar.gz -C $TESTBED_STATE");
    let root = image_root();
    for program in ["linkmap-sidecar", "linkmap-plugin", "linkmap-manager"] {
        sh(&format!("cmp $TESTBED_STATE/{program} {}/usr/local/bin/{program}", root.display()));
        assert_eq!(sh(&format!("$TESTBED_STATE/{program} --version")), format!("{program} {version}\n"));
    }
    assert_eq!(
        sh("PATH=$TESTBED_STATE:$PATH kubectl linkmap --version"),
        format!("kubectl-linkmap {version}\n")
    );
    assert!(!root.join("usr/local/bin/kubectl-linkmap").exists());
    let manifest = sh("kubectl patch --local -f target/dist/*.krew.yaml --type=merge -p {} -o json");
    let platform = &manifest.parse::<serde_json::Value>().unwrap()["spec"]["platforms"][0];
    let [checksum, archive, program] = ["sha256", "uri", "bin"].map(|key| platform[key].as_str().unwrap());
    sh(&format!(
        "cd target/dist; echo '{checksum}  {archive}' | sha256sum --check; tar -tf {archive} {program}"
    ));
    let render = |chart: &str| sh(&format!("helm template linkmap {chart} -f deploy/values/fleet.yaml"));
    assert_eq!(render(&format!("target/dist/linkmap-{version}.tgz")), render("deploy/helm/linkmap"));
}
