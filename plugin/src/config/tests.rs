use super::*;

#[test]
fn a_mistake_is_refused_with_its_place_and_cause() {
    for (rules, parts) in [
        ("{source: intel, colour: red}", &["colour", "line 2"][..]),
        ("{source: intel, share: {replica: 2}}", &["replica", "line 2"]),
        ("{source: amd}", &["amd", "intel", "line 2"]),
        ("{name: a.b/c}", &["source"]),
        ("{source: intel, name: accel}", &["invalid resource name \"accel\"", "line 2"]),
        ("{source: intel, name: kubernetes.io/a}", &["reserves"]),
        ("{source: intel, name: a.b/c_}", &["at each end"]),
        ("{source: intel, model: \"(\"}", &["invalid regex", "line 2"]),
        ("{source: intel, unit: tile}", &["resources[0]", "needs a `name`"]),
        ("{source: nvidia, monitoring: split}", &["`monitoring` does not apply"]),
        ("{source: intel, share: {memory: 1Gi, limit: hami}}", &["`limit: hami` does not apply"]),
        ("{source: nvidia, by-path: all}", &["`by-path` does not apply"]),
        ("{source: intel, by-path: some}", &["some", "single, none, all", "line 2"]),
        ("{source: intel, cdi-kind: a.b/c}", &["`cdi-kind` does not apply"]),
        ("{source: nvidia, cdi-kind: a.b/c, cdi: false}", &["cannot go with `cdi: false`"]),
        ("{source: nvidia, cdi-kind: nvidia.com/gpu=all}", &["invalid CDI kind", "line 2"]),
        ("{source: nvidia, cdi-kind: gpu}", &["invalid CDI kind"]),
        ("{source: file, name: a.b/c}", &["needs `file`"]),
        ("{source: dev, match: a}", &["needs a `name`"]),
        ("{source: intel}, {source: intel, unit: tile, name: a.b/c}", &["resources[1]", "twice"]),
        ("{source: intel, name: a.b/c}, {source: nvidia, name: a.b/c}", &["has the name a.b/c too"]),
        ("{source: nvidia, share: {replicas: 0}}", &["at least 1"]),
        ("{source: nvidia, share: {replicas: 2, memory: 1Gi}}", &["choose one"]),
        ("{source: nvidia, share: {memory: 1G}}", &["256Mi or 1Gi", "line 2"]),
        ("{source: nvidia, share: {memory: 1024}}", &["256Mi or 1Gi"]),
        ("{source: nvidia, share: {replicas: 2, limit: hami}}", &["`limit` needs `memory`"]),
        ("{source: nvidia, share: {memory: 1Gi, limit: vcuda}}", &["`assigned-by`"]),
        ("{source: cambricon, share: {memory: 512Mi, limit: split}}", &["whole GiB"]),
        ("", &["no resources"]),
    ] {
        let message = format!("{:#}", parse(&format!("resources:\n  [{rules}]")).unwrap_err());
        assert!(parts.iter().all(|part| message.contains(part)), "{rules}: {message}");
    }
    assert!(parse("- source: intel").unwrap_err().to_string().contains("under `resources:`"));
    assert!(parse("resources: [{source: intel}]\n---\nresources: [{source: nvidia}]").is_err());
}

#[test]
fn a_file_saved_on_windows_means_the_same_and_paths_are_beside_it() {
    let text = "resources:\n  - source: intel\n    monitoring: off\n\n  - {source: file, name: a.b/c, file: t.json}\n";
    let directory = tempfile::tempdir().unwrap();
    let load = |text: &str| {
        std::fs::write(directory.path().join("c"), text).unwrap();
        Config::load(Some(&directory.path().join("c"))).unwrap().rules
    };
    assert_eq!(load(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), load(text));
    assert_eq!(load(text)[0].monitoring, Some(Monitoring::Off));
    assert_eq!(load(text)[1].file, Some(directory.path().join("t.json")));
}
