//! Checks that no modules import each other in a circle.
//!
//! It compares the modules of each folder with each other, counting all that their submodules import. A module may
//! use what its parent defines. An import through a `use` elsewhere counts for the module that defines the item.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use linkmap_tests::{read, repository, write};
use syn::{Item, Meta, UseTree, visit::Visit};

/// A path in Rust, as its segments. A module's starts below `crate`.
type Segments = Vec<String>;
type Crate = BTreeMap<Segments, Module>;

#[derive(Default)]
struct Module {
    children: Vec<String>,
    /// Maps each name that a `use` brings in to its path.
    imports: BTreeMap<String, Segments>,
    paths: Vec<Segments>,
}

impl Module {
    fn add_use(&mut self, tree: &UseTree, mut path: Segments) {
        let (ident, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(&step.tree, path);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(tree, path.clone()));
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        path.extend((ident != "self").then(|| ident.to_string()));
        self.imports.insert(name.or(path.last().cloned()).unwrap(), path.clone());
        self.paths.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let is_for_tests =
            |meta: &Meta| matches!(meta, Meta::List(list) if list.tokens.to_string() == "test");
        match item {
            Item::Mod(module) if module.attrs.iter().any(|attribute| is_for_tests(&attribute.meta)) => {}
            Item::Mod(module) if module.content.is_none() => self.children.push(module.ident.to_string()),
            Item::Use(import) => self.add_use(&import.tree, Vec::new()),
            _ => syn::visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }
}

fn load(source: &Path, name: Segments, modules: &mut Crate) {
    let stem = if name.is_empty() { "lib".into() } else { name.join("/") };
    let text = read(source.join(format!("{stem}.rs"))) + &read(source.join(stem).join("mod.rs"));
    assert!(!text.is_empty(), "{name:?} has no file in {}", source.display());
    let mut module = Module::default();
    module.visit_file(&syn::parse_file(&text).unwrap());
    for child in &module.children {
        load(source, [&name[..], std::slice::from_ref(child)].concat(), modules);
    }
    modules.insert(name, module);
}

/// Returns the module that defines what `path` names in the module `at`. For another crate's item, that is the importer.
fn resolve(modules: &Crate, mut at: Segments, path: &[String]) -> Segments {
    for (index, segment) in path.iter().enumerate() {
        let module = &modules[&at];
        match segment.as_str() {
            "crate" => at.clear(),
            "super" => drop(at.pop()),
            "self" => {}
            _ if module.children.contains(segment) => at.push(segment.clone()),
            _ => {
                let Some(import) = module.imports.get(segment).filter(|import| import[0] != *segment) else {
                    break;
                };
                return resolve(modules, at, &[import, &path[index + 1..]].concat());
            }
        }
    }
    at
}

/// Describes each import that is part of a circle.
fn circles(source: &Path) -> Vec<String> {
    let mut modules = Crate::new();
    load(source, Vec::new(), &mut modules);
    let mut imports = BTreeMap::new();
    for (name, module) in &modules {
        for path in &module.paths {
            let target = resolve(&modules, name.clone(), path);
            if let Some(fork) = name.iter().zip(&target).position(|(a, b)| a != b) {
                let example = format!("{} uses {}", name.join("::"), path.join("::"));
                imports.insert([&name[..=fork], &target[..=fork]].map(|side| side.join("::")), example);
            }
        }
    }
    let leads_back = |[from, to]: &[String; 2]| {
        let mut reached = BTreeSet::from([to]);
        let mut next = vec![to];
        while let Some(module) = next.pop() {
            let targets = imports.keys().filter(|[from, _]| from == module).map(|[_, to]| to);
            next.extend(targets.filter(|to| reached.insert(to)));
        }
        reached.contains(from)
    };
    imports.iter().filter(|(import, _)| leads_back(import)).map(|(_, example)| example.clone()).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let crates = [".", "daemon", "k8s", "kubectl", "manager", "plugin", "sidecar"];
    let found = crates.map(|name| (name, circles(&repository().join(name).join("src"))));
    assert!(found.iter().all(|(_, circles)| circles.is_empty()), "{found:#?}");
}

#[test]
fn a_circle_is_found_through_a_submodule_and_a_use_elsewhere() {
    let source = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("lib.rs", "mod a; mod b; mod c; pub use self::a::A;"),
        ("a.rs", "mod inner; pub struct A;"),
        ("a/inner.rs", "fn f() { crate::b::g() }"),
        ("b.rs", "use crate::{A, c::C};"),
        ("c.rs", "pub struct C; #[cfg(test)] mod tests { use crate::a::A; }"),
    ] {
        write(source.path().join(file), text);
    }
    assert_eq!(circles(source.path()), ["a::inner uses crate::b::g", "b uses crate::A"]);
}
