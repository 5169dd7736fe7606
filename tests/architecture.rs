//! The dependency direction of docs/architecture.md, checked on the paths in the source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module's path, starting with its crate's name.
type ModulePath = Vec<String>;

const CRATE_DIRECTORIES: [(&str, &str); 5] = [
    ("safestr", "src"),
    ("safestr_cli", "crates/cli/src"),
    ("safestr_core", "crates/core/src"),
    ("safestr_journal", "crates/journal/src"),
    ("safestr_rdb", "crates/rdb/src"),
];

/// A module may import the core's layers up to the one named here, and those that follow it.
const ALLOWED_CORE_IMPORTS: [(&str, &str); 13] = [
    ("safestr_core::types", "types"),
    ("safestr_core::syntax", "syntax"),
    ("safestr_core::policy", "policy"),
    ("safestr_core::expiry", "expiry"),
    ("safestr_core::keyspace", "keyspace"),
    ("safestr_core::engine", "engine"),
    ("safestr_core::audit", "policy audit"),
    ("safestr_journal", "expiry"),
    ("safestr_rdb", "syntax"),
    ("safestr_cli", "expiry audit"),
    ("safestr::host", "keyspace"),
    ("safestr::journal", "expiry"),
    ("safestr", "engine audit"),
];
const CORE_LAYERS: [&str; 6] = ["types", "syntax", "policy", "expiry", "keyspace", "engine"];

/// Each module's source, without comments and unit tests.
fn read_modules(module: ModulePath, directory: &Path, modules: &mut BTreeMap<ModulePath, String>) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let child = [&module[..], &[name.into()]].concat();
        if path.is_dir() {
            modules.entry(child.clone()).or_default();
            read_modules(child, &path, modules);
        } else if path.extension() == Some("rs".as_ref()) {
            let source = fs::read_to_string(&path).unwrap();
            let lines = source.split("#[cfg(test)]\nmod tests").next().unwrap().lines();
            let code = lines.filter(|line| !line.trim_start().starts_with("//"));
            let owner_module =
                if ["mod", "lib", "main"].contains(&name) { module.clone() } else { child };
            modules.insert(owner_module, code.collect::<Vec<_>>().join("\n"));
        }
    }
}

/// Appends the paths of the tree at the start of `text`, such as `a::{b, c::d}`, and returns the rest.
fn parse_tree<'a>(mut text: &'a str, mut path: ModulePath, paths: &mut Vec<ModulePath>) -> &'a str {
    loop {
        if let Some(mut list_text) = text.strip_prefix('{') {
            while !list_text.trim_start().starts_with('}') {
                list_text = parse_tree(list_text.trim_start(), path.clone(), paths);
                list_text =
                    list_text[list_text.find([',', '}']).unwrap()..].trim_start_matches(',');
            }
            return &list_text.trim_start()[1..];
        }
        let end_offset =
            text.find(|character: char| !character.is_alphanumeric() && character != '_');
        let (segment, remaining_text) = text.split_at(end_offset.unwrap_or(text.len()));
        match segment {
            "crate" => path.truncate(1),
            "super" => _ = path.pop(),
            "self" | "" => {}
            _ if segment.starts_with("safestr_") => path = vec![segment.into()],
            _ => path.push(segment.into()),
        }
        let Some(remaining_text) = remaining_text.strip_prefix("::") else {
            paths.push(path);
            return remaining_text;
        };
        text = remaining_text;
    }
}

fn find_paths(module: &ModulePath, source: &str) -> Vec<ModulePath> {
    let mut paths = Vec::new();
    for path_prefix in
        ["crate::", "super::", "safestr_core::", "safestr_journal::", "safestr_rdb::", "use "]
    {
        for (offset, _) in source
            .match_indices(path_prefix)
            .filter(|&(offset, _)| !source[..offset].ends_with("::"))
        {
            parse_tree(source[offset..].trim_start_matches("use "), module.clone(), &mut paths);
        }
    }
    paths
}

/// The module that defines the item at `path`, through any re-exports.
fn resolve_path(path: &[String], imports: &BTreeMap<ModulePath, Vec<ModulePath>>) -> ModulePath {
    let len = (1..=path.len()).rfind(|&len| imports.contains_key(&path[..len])).unwrap();
    let is_reexport = |other_path: &&ModulePath| {
        other_path.last() == path.get(len) && !other_path.starts_with(&path[..=len])
    };
    let reexport = path.get(len).and_then(|_| imports[&path[..len]].iter().find(is_reexport));
    reexport.map_or_else(|| path[..len].into(), |other_path| resolve_path(other_path, imports))
}

/// Each pair of a module and one that it imports.
fn find_dependencies() -> BTreeSet<(ModulePath, ModulePath)> {
    let mut modules = BTreeMap::new();
    for (name, directory) in CRATE_DIRECTORIES {
        read_modules(
            vec![name.into()],
            &Path::new(env!("CARGO_MANIFEST_DIR")).join(directory),
            &mut modules,
        );
    }
    let imports: BTreeMap<_, _> = modules
        .iter()
        .map(|(module, source)| (module.clone(), find_paths(module, source)))
        .collect();
    let pairs =
        imports.iter().flat_map(|(module, paths)| paths.iter().map(move |path| (module, path)));
    let dependencies: BTreeSet<_> =
        pairs.map(|(module, path)| (module.clone(), resolve_path(path, &imports))).collect();
    assert!(dependencies.len() > 500, "only {} imports were found", dependencies.len());
    dependencies
}

#[test]
fn each_layer_imports_only_the_allowed_parts_of_the_core() {
    for (module, imported_path) in find_dependencies() {
        let name = module.join("::");
        let [crate_name, layer, ..] = &imported_path[..] else { continue };
        if crate_name != "safestr_core" || name == "safestr_core" {
            continue;
        }
        let (_, allowed_layers) =
            ALLOWED_CORE_IMPORTS.iter().find(|(prefix, _)| name.starts_with(prefix)).unwrap();
        let highest_layer_index =
            CORE_LAYERS.iter().position(|layer| allowed_layers.starts_with(layer)).unwrap();
        let is_import_allowed = CORE_LAYERS[..=highest_layer_index].contains(&&**layer)
            || allowed_layers.ends_with(&**layer);
        assert!(is_import_allowed, "{name} must not import {}", imported_path.join("::"));
    }
}

#[test]
fn sibling_modules_form_no_cycle() {
    let mut edges = BTreeSet::new();
    for (module, imported_path) in find_dependencies() {
        let common_prefix_len =
            module.iter().zip(&imported_path).take_while(|(left, right)| left == right).count();
        if common_prefix_len < module.len().min(imported_path.len()) {
            edges.insert((
                module[..=common_prefix_len].join("::"),
                imported_path[..=common_prefix_len].join("::"),
            ));
        }
    }
    // An edge is in no cycle if its source has no incoming edge, or its target no outgoing edge.
    while let Some(edge) = edges.iter().find(|(source_module, target_module)| {
        !edges.iter().any(|other_edge| other_edge.1 == *source_module)
            || !edges.iter().any(|other_edge| other_edge.0 == *target_module)
    }) {
        edges.remove(&edge.clone());
    }
    assert!(edges.is_empty(), "these imports form cycles: {edges:#?}");
}
