//! Merges the entries of several nodes.

use std::collections::HashMap;

use safestr_core::policy::counters::Counter;
use serde_json::Value as Json;

use super::query::Entry;

/// Sums the counters of equal rules, and adds `nodes`: the number of nodes that have the rule.
pub fn merge_rules(mut rules: Vec<Entry>) -> Vec<Entry> {
    rules.iter_mut().for_each(|rule| _ = rule.insert("nodes".into(), 1.into()));
    let summed_fields = [&Counter::ALL.map(Counter::name)[..], &["nodes"]].concat();
    let get_identity = |rule: &Entry| {
        let settings = rule.iter().filter(|(name, _)| !summed_fields.contains(&name.as_str()));
        settings.map(|(_, value)| value.clone()).collect()
    };
    merge_entries(rules, get_identity, &summed_fields)
}

/// Groups as one node's `SAFE.LOG` does: newest first, each with the sample of its latest violation.
pub fn merge_log(mut groups: Vec<Entry>) -> Vec<Entry> {
    groups.sort_by_key(|group| group["age-seconds"].as_i64());
    let get_identity = |group: &Entry| {
        let address = group["client"].as_str().unwrap_or_default();
        let ip = address.rsplit_once(':').map_or(address, |(ip, _)| ip);
        let service = group["name"].as_str().unwrap_or(ip);
        let fields = ["rule", "db", "command", "outcome", "user"].map(|name| group[name].clone());
        fields.into_iter().chain([service.into()]).collect()
    };
    merge_entries(groups, get_identity, &["count"])
}

/// Keeps the first entry of each identity, with the sums of `summed_fields`.
fn merge_entries(
    entries: Vec<Entry>,
    get_identity: impl Fn(&Entry) -> Vec<Json>,
    summed_fields: &[&str],
) -> Vec<Entry> {
    let (mut merged_entries, mut indexes) = (Vec::<Entry>::new(), HashMap::new());
    for entry in entries {
        let index = *indexes.entry(get_identity(&entry)).or_insert(merged_entries.len());
        let Some(first_entry) = merged_entries.get_mut(index) else {
            merged_entries.push(entry);
            continue;
        };
        for &name in summed_fields {
            let sum: u64 =
                [&*first_entry, &entry].iter().filter_map(|entry| entry.get(name)?.as_u64()).sum();
            first_entry.insert(name.into(), sum.into());
        }
    }
    merged_entries
}
