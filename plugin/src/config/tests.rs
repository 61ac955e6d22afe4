use std::collections::BTreeSet;

use linkmap::source::all_keys;
use linkmap_tests::assert_contains;
use serde_json::Value;

use super::*;

fn parse(text: &str) -> Result<Vec<Rule>> {
    Config::parse(text, "".as_ref()).map(|config| config.rules)
}

#[test]
fn a_mistake_is_refused_with_its_place_and_cause() {
    for (rules, parts) in [
        ("{source: intel, colour: red}", &["colour", "line 2"][..]),
        ("{source: intel, share: {replica: 2}}", &["replica", "line 2"]),
        ("{source: acme}", &["acme", "intel", "line 2"]),
        ("{name: a.b/c}", &["source"]),
        ("{source: intel, name: accel}", &["invalid resource name \"accel\"", "line 2"]),
        ("{source: intel, name: kubernetes.io/a}", &["reserves"]),
        ("{source: intel, name: a.b/c_}", &["at each end"]),
        ("{source: intel, model: \"(\"}", &["invalid regex", "line 2"]),
        ("{source: intel, unit: tile}", &["resources[0]", "needs a `name`"]),
        ("{source: nvidia, monitoring: split}", &["`monitoring` does not apply"]),
        ("{source: intel, share: {memory: 1Gi, limit: hami}}", &["`limit: hami` does not apply"]),
        ("{source: nvidia, by-path: all}", &["`by-path` does not apply"]),
        ("{source: intel, by-path: some}", &["some", "`single`, `none`, `all`", "line 2"]),
        ("{source: intel, cdi-kind: a.b/c}", &["`cdi-kind` does not apply"]),
        ("{source: nvidia, cdi-kind: a.b/c, cdi: false}", &["cannot go with `cdi: false`"]),
        ("{source: nvidia, cdi-kind: nvidia.com/gpu=all}", &["invalid CDI kind", "line 2"]),
        ("{source: nvidia, cdi-kind: gpu}", &["invalid CDI kind"]),
        ("{source: file, name: a.b/c}", &["needs `file`"]),
        ("{source: intel, partitions: single}", &["`partitions` does not apply to the source intel"]),
        (
            "{source: nvidia, partitions: mixed, share: {memory: 1Gi, limit: hami}}",
            &["`limit` needs whole cards"],
        ),
        ("{source: dev, match: a}", &["needs a `name`"]),
        ("{source: intel}, {source: intel, unit: tile, name: a.b/c}", &["resources[1]", "twice"]),
        ("{source: intel, name: a.b/c}, {source: nvidia, name: a.b/c}", &["has the name a.b/c too"]),
        ("{source: intel, only: [0]}, {source: intel, name: a.b/c, only: [0]}", &["twice"]),
        ("{source: intel, only: []}", &["`only` lists no card"]),
        ("{source: intel, only: }", &["`only` lists no card"]),
        ("{source: intel, only: 0}", &["`only`", "expected a sequence"]),
        ("{source: intel, except: [-1]}", &["-1 names no card"]),
        ("{source: intel, except: ['0,1']}", &["give each its own entry"]),
        ("{source: nvidia, share: {replicas: 0}}", &["at least 1"]),
        ("{source: nvidia, share: {replicas: 2, memory: 1Gi}}", &["choose one"]),
        ("{source: nvidia, share: {memory: 1G}}", &["256Mi or 1Gi", "line 2"]),
        ("{source: nvidia, share: {memory: 1024}}", &["256Mi or 1Gi"]),
        ("{source: nvidia, share: {replicas: 2, limit: hami}}", &["`limit` needs `memory`"]),
        ("{source: nvidia, share: {memory: 1Gi, limit: vcuda}}", &["`assigned-by`"]),
        ("{source: cambricon, share: {memory: 512Mi, limit: split}}", &["whole GiB"]),
        ("{source: nvidia, share: {memory: 1Gi, limit: }}", &["`share.limit`", "null", "line 2"]),
        ("{source: intel, links: }", &["`links`", "null"]),
        ("{source: intel, share: {replicas: 2, policy: !tight }}", &["tight", "line 2"]),
        ("{source: intel, model: !Flex }", &["`model`", "expected a string", "line 2"]),
        ("{source: intel, share.replicas: 2}", &["unknown key", "replicas"]),
        ("{source: intel, api: cdi}", &["`device-plugin`, `dra`, `none`", "line 2"]),
        ("{source: intel, api: none, share: {sriov: 2}}", &["`share.sriov` does not go with `api: none`"]),
        ("{source: intel, api: none, monitoring: split}", &["let Intel's plugin offer"]),
        ("{source: amd, api: none, links: require, assigned-by: a}", &["`links` does", "`assigned-by` does"]),
        ("{source: intel, api: dra, links: require}", &["matchAttribute: linkmap/group4", "line 2"]),
        (
            "{source: intel, api: dra, assigned-by: linkmap}",
            &["`assigned-by` does not go", "api: device-plugin"],
        ),
        ("{source: intel, api: dra, numa-hints: false}", &["resource.kubernetes.io/numaNode"]),
        ("{source: intel, api: dra, share: {replicas: 2}}", &["one ResourceClaim"]),
        ("{source: cambricon, api: dra, share: {memory: 1Gi, limit: split}}", &["`limit: hami` or"]),
        ("{source: nvidia, api: dra, share: {memory: 1Gi, limit: vcuda}}", &["`limit: vcuda` does not go"]),
        ("{source: nvidia, api: dra, share: {memory: 1Gi, limit: gemini}}", &["`limit: gemini` does not go"]),
        ("{source: intel}, {source: intel, api: dra}", &["resources[1]", "twice"]),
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
    let file = directory.path().join("t.json");
    let spelled_out =
        format!("resources: [{{source: intel}}, {{source: file, name: a.b/c, file: {}}}]", file.display());
    assert_eq!(load(text), parse(&spelled_out).unwrap());
}

#[test]
fn one_run_reports_every_mistake_once_with_its_line() {
    let text = "resources:
      - source: intel
        colour: red
        name: accel
        share:
          memory: 1G
          limit: hami
      - source: dev
        cdi: true
      - {source: nvidia, name: a.b/c}
      - {source: cambricon, name: a.b/c}";
    let message = parse(text).unwrap_err().to_string();
    let errors = message.split("resources[").skip(1).collect_vec();
    let expected = [
        ("0]: `name`: invalid resource name", "line 4,"),
        ("0]: `share.memory`: size", "line 6,"),
        ("0]: `limit: hami` does not apply", "line 7,"),
        ("0]: unknown key `colour`", "line 3,"),
        ("1]: the source dev needs a `name`", "line 8,"),
        ("1]: this source needs `match`", ""),
        ("1]: `cdi` does not apply", "line 9,"),
        ("3]: ", ""),
        ("2] has the name a.b/c too", ""),
    ];
    assert_eq!(errors.len(), expected.len(), "{message}");
    for (error, (start, line)) in errors.iter().zip(expected) {
        assert!(error.starts_with(start) && error.contains(line), "{error}");
    }
}

#[test]
fn a_value_means_what_its_key_takes_however_yaml_would_type_it() {
    let rule = |keys: &str| parse(&format!("# é\nresources: [{{{keys}}}]")).unwrap();
    for (written, plain) in [
        ("source: intel, model: 0x0bd5", "source: intel, model: '0x0bd5'"),
        ("source: intel, model: 1.10", "source: intel, model: '1.10'"),
        ("source: intel, model: &m no, assigned-by: *m", "source: intel, model: 'no', assigned-by: 'no'"),
        ("<<: {source: intel, model: 0x10}", "source: intel, model: '0x10'"),
        ("source: intel, share: {replicas: '4'}", "source: intel, share: {replicas: 4}"),
        (
            "source: nvidia, cdi: 'yes', ignore-xids: ['1', 2]",
            "source: nvidia, cdi: true, ignore-xids: [1, 2]",
        ),
        (
            "source: nvidia, unit: card, monitoring: ~, share: {limit: none, recreate-vfs: false}",
            "source: nvidia",
        ),
    ] {
        assert_eq!(rule(written), rule(plain), "{written}");
    }
}

#[test]
fn the_charts_schema_has_exactly_the_configs_keys_and_sources() {
    let schema =
        linkmap_tests::read_json(linkmap_tests::repository().join("deploy/helm/linkmap/values.schema.json"));
    let rule = &schema["properties"]["sources"]["items"]["properties"];
    let keys = |object: &Value, prefix| {
        object.as_object().unwrap().keys().map(|key| format!("{prefix}{key}")).collect_vec()
    };
    let in_schema = [keys(rule, ""), keys(&rule["share"]["properties"], "share.")].concat();
    assert_eq!(
        in_schema.iter().filter(|key| *key != "share").sorted().collect_vec(),
        all_keys().into_iter().sorted().collect_vec()
    );
    assert_eq!(rule["source"]["enum"], SOURCES.iter().map(|source| source.name).collect::<Value>());

    let limits =
        SOURCES.iter().flat_map(|source| source.limits).map(|limit| format!("{limit:?}").to_lowercase());
    let in_schema: BTreeSet<String> =
        serde_json::from_value(rule["share"]["properties"]["limit"]["enum"].clone()).unwrap();
    assert_eq!(in_schema, limits.chain(["none".into()]).collect());
}

#[test]
fn every_folder_of_a_source_is_in_the_registry() {
    let directory = linkmap_tests::repository().join("src/source");
    let folders = linkmap::host::list_directory(&directory)
        .unwrap()
        .into_iter()
        .filter(|name| directory.join(name).join("mod.rs").exists());
    assert_eq!(folders.collect_vec(), SOURCES.iter().map(|source| source.name).sorted().collect_vec());
}

#[test]
fn a_tag_alone_names_a_choice() {
    let rules = |rule: &str| parse(&format!("resources: [{rule}]")).unwrap();
    for tagged in [
        "{source: !intel , links: !require , share: {replicas: 2, policy: !pack }}",
        "{source: intel, name: a.b/c, unit: !tile , monitoring: !off , by-path: !all }",
        "{source: nvidia, share: {memory: 1Gi, limit: !hami }}",
    ] {
        assert_eq!(rules(tagged), rules(&tagged.replace('!', "")), "{tagged}");
    }
}

#[test]
fn regexes_that_take_too_much_memory_together_are_refused_in_both_forms() {
    let configs = |class: &str, count| {
        let regexes = || (0..count).map(|at| format!("'{class}{{150}}{at}'"));
        let rules =
            regexes().zip(0..).map(|(regex, at)| format!("{{source: dev, name: a.b/c{at}, match: {regex}}}"));
        let entries = regexes().map(|regex| format!("{{devicematch: {regex}, nummaxdevices: 1}}"));
        [format!("resources: [{}]", rules.format(", ")), format!("[{}]", entries.format(", "))]
    };
    for config in configs(r"\w", 30) {
        assert_contains(parse(&config).unwrap_err().to_string(), "over the limit of 32 MiB");
    }
    for config in [configs(r"\w", 1), configs("[[:word:]]", 30)].concat() {
        parse(&config).unwrap();
    }
    assert_contains(parse(&configs(&r"\w".repeat(9000), 1)[0]).unwrap_err().to_string(), "limit of 16 KiB");
}
