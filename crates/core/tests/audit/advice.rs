//! Checks the advice for the keyspaces in `labelled/`, each with short and long idle times.
//!
//! A `## ` line starts a keyspace in the format of `Keyspace::from_definition`. No persistent key
//! may be in a `leak` shape, or under the rule of one, unless its line has a `label` that says so:
//!
//! | Label | Expected |
//! |---|---|
//! | `keep` | `keep`, with no rule |
//! | `leak` | `leak`, with rules that cover 95% of the keys |
//! | `idle-leak` | the same if the keys have long been idle, and otherwise `unknown` |
//! | `missed-leak` | `unknown`, although the keys leak |

use std::collections::BTreeSet;

use safestr_core::audit::{Advice, LIBRARIES, Report, Shape};

use crate::keyspace::*;

const LIBRARY_KEYSPACES: &str = include_str!("labelled/libraries.txt");

/// Yields each keyspace's title and definition.
fn split_keyspaces(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split("\n## ").skip(1).map(|section| section.split_once('\n').unwrap())
}

fn find_errors(keyspace: &Keyspace, report: &Report) -> Vec<String> {
    let mut errors = BTreeSet::new();
    for shape in report.unruled_shapes.iter().chain(&report.expiring_shapes) {
        let expected_advice = match keyspace.get_sample_key(shape).label {
            Label::Keep => Some(Advice::Keep),
            Label::Leak => Some(Advice::Leak),
            Label::IdleLeak if keyspace.idle_times == IdleTimes::UpTo60Days => Some(Advice::Leak),
            Label::IdleLeak | Label::MissedLeak => Some(Advice::Unknown),
            Label::Permanent => None,
        };
        let is_expected =
            expected_advice.map_or(shape.advice != Advice::Leak, |advice| advice == shape.advice);
        if !is_expected || shape.advice == Advice::Keep && shape.rule.is_some() {
            errors.insert(format!("{} is {:?}: {}", shape.label, shape.advice, shape.reason));
        }
    }
    let is_leak = |shape: &&Shape| shape.advice == Advice::Leak;
    let mut covered_keys = BTreeSet::new();
    for shape in report.unruled_shapes.iter().filter(is_leak) {
        for (key_id, key) in
            keyspace.find_covered_keys(shape).into_iter().filter(|(_, key)| key.ttl.is_none())
        {
            covered_keys.insert(key_id);
            if matches!(key.label, Label::Keep | Label::Permanent) {
                errors.insert(format!("{:?} covers {}", shape.rule, key.family.escape_ascii()));
            }
        }
    }
    let leaked_keys = keyspace.keys.iter().filter(|(_, key)| key.label == Label::Leak);
    let missed_count =
        leaked_keys.clone().filter(|(key_id, _)| !covered_keys.contains(key_id)).count();
    if 20 * missed_count > leaked_keys.count() {
        errors.insert(format!("no rule covers {missed_count} leaked keys"));
    }
    errors.into_iter().collect()
}

fn assert_labels(text: &str) {
    let mut failures = Vec::new();
    for (title, definition) in split_keyspaces(text) {
        let mut keyspace = Keyspace::from_definition(definition);
        for idle_times in [IdleTimes::UnderOneMinute, IdleTimes::UpTo60Days] {
            keyspace.idle_times = idle_times;
            let errors = find_errors(&keyspace, &keyspace.run_audit());
            failures
                .extend(errors.iter().map(|error| format!("{title} ({idle_times:?}): {error}")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn known_cases_get_their_labels() {
    assert_labels(include_str!("labelled/known-cases.txt"));
}

#[test]
fn projects_without_a_library_row_get_their_labels() {
    assert_labels(include_str!("labelled/other-projects.txt"));
}

#[test]
fn similar_keyspaces_get_their_labels() {
    assert_labels(include_str!("labelled/look-alikes.txt"));
}

#[test]
fn each_library_has_a_source_and_a_keyspace_that_identifies_it() {
    assert_labels(LIBRARY_KEYSPACES);
    for library in LIBRARIES {
        let section = split_keyspaces(LIBRARY_KEYSPACES).find(|(title, _)| *title == library.name);
        let (_, definition) = section.unwrap_or_else(|| panic!("no keyspace for {}", library.name));
        for shape in Keyspace::from_definition(definition).run_audit().unruled_shapes {
            assert_eq!(shape.library, Some(library.name), "{}", shape.pattern);
        }
        assert!(library.source.contains('/'), "{} names no repository", library.name);
    }
}

#[test]
fn held_out_keyspaces_get_their_labels() {
    assert_labels(include_str!("labelled/held-out.txt"));
}

#[test]
fn operational_keyspaces_get_their_labels() {
    assert_labels(include_str!("labelled/operations.txt"));
}
