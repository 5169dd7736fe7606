//! Property tests on random keyspaces. `SAFESTR_SEEDS` sets their number.

use fastrand::Rng;
use safestr_core::audit::{Options, Shape};
use safestr_core::types::KeyType;

use crate::keyspace::*;
use crate::names::{ID_FORMATS, choose_word};

fn get_seed_count() -> u64 {
    std::env::var("SAFESTR_SEEDS").map_or(60, |value| value.parse().unwrap())
}

/// Returns the keyspace and its largest family.
fn generate_keyspace(seed: u64) -> (Keyspace, String) {
    let (mut keyspace, rng) = (Keyspace::new(seed), &mut Rng::with_seed(seed));
    let mut words: Vec<_> =
        "sess cart feed order token quota draft stock audit badge invoice profile wallet report \
         coupon device search upload review thread ledger ticket avatar"
            .split(' ')
            .collect();
    rng.shuffle(&mut words);
    let (separator, prefix) = (choose_word(": : : _ . / |", rng), choose_word("  app shop", rng));
    let join_parts = |parts: &[&str]| {
        let parts =
            [prefix].into_iter().chain(parts.iter().copied()).filter(|part| !part.is_empty());
        parts.collect::<Vec<_>>().join(separator)
    };
    let mut families = Vec::new();
    for count in [rng.usize(300..900), rng.usize(20..300), rng.usize(1..100)] {
        // If an id may contain the separator, its end is ambiguous.
        let is_unambiguous =
            |id: &&str| separator == ":" || !"url slug name fullname".contains(*id);
        let mut choose_id = || {
            let id_formats: Vec<_> = ID_FORMATS.into_iter().filter(is_unambiguous).collect();
            format!("<{}>", rng.choice(id_formats).unwrap())
        };
        let (id, other_id) = (choose_id(), choose_id());
        let [prefix_word, suffix_word, sibling_word, rare_word] =
            [(); 4].map(|()| words.pop().unwrap());
        let (family, sibling_family, rare_family) = match rng.u8(..4) {
            0 => (
                join_parts(&[prefix_word, &id]),
                join_parts(&[suffix_word, &id]),
                join_parts(&[prefix_word, &id, rare_word]),
            ),
            1 => (
                join_parts(&[prefix_word, &id, suffix_word]),
                join_parts(&[prefix_word, &id, sibling_word]),
                join_parts(&[prefix_word, &id, rare_word]),
            ),
            2 => (
                join_parts(&[&id, prefix_word]),
                join_parts(&[&id, suffix_word]),
                join_parts(&[&id, prefix_word, rare_word]),
            ),
            _ => (
                join_parts(&[prefix_word, &id, suffix_word, &other_id]),
                join_parts(&[prefix_word, &id, sibling_word]),
                join_parts(&[prefix_word, &id, suffix_word, "seq"]),
            ),
        };
        let key_type = [KeyType::String, KeyType::String, KeyType::Hash][rng.usize(..3)];
        keyspace
            .with_type(key_type)
            .add_keys(count, &family)
            .with_type(key_type)
            .with_ttl(DAY)
            .add_keys(count / 3 * rng.usize(..2), &family);
        keyspace
            .with_type(key_type)
            .add_keys(rng.usize(..count), sibling_family)
            .with_type(key_type)
            .add_keys(rng.usize(..3), rare_family);
        keyspace.with_type(key_type).add_keys(
            rng.usize(..2),
            join_parts(&[prefix_word, choose_word("counter next_id", rng)]),
        );
        keyspace.with_type(key_type).with_db(5).add_keys(rng.usize(..2), &family);
        families.push(family);
    }
    (keyspace, families.swap_remove(0))
}

#[test]
fn no_rule_covers_a_key_of_another_family_and_most_leaks_get_one() {
    let seed_count = get_seed_count();
    let (mut isolation_failures, mut coverage_failures) = (Vec::new(), Vec::new());
    for seed in 0..seed_count {
        let (keyspace, leak_family) = generate_keyspace(seed);
        match keyspace.check_rule_isolation(&keyspace.run_audit()) {
            Err(error) => isolation_failures.push(format!("seed {seed}: {error}")),
            Ok(()) => coverage_failures.extend(
                keyspace
                    .find_leak_rules(leak_family)
                    .err()
                    .map(|error| format!("seed {seed}: {error}")),
            ),
        }
    }
    assert!(isolation_failures.is_empty(), "{}", isolation_failures.join("\n\n"));
    // For some pairs of families, no glob matches only one of them.
    assert!(coverage_failures.len() as u64 * 10 < seed_count, "{}", coverage_failures.join("\n\n"));
}

#[test]
fn a_few_words_before_a_common_suffix_are_not_covered_by_the_rule_for_their_prefix() {
    let keyspace = generate_keyspace(2937).0;
    keyspace.assert_rule_isolation(&keyspace.run_audit());
}

/// Keys that an application may write after the audit, in lengths around those of common ids.
fn add_future_keys(keyspace: &mut Keyspace) {
    for family in [
        "<word>",
        "<word>:<word>",
        "<word>:<n>",
        "<word>:<word>:<code>",
        "<word>:<uuid>",
        "<word>:<time>",
        "<word>.<word>@<md5>",
        "<2015-2026>:<word>",
        "bull:<letters>-<letters>-<letters>:<1-99999>",
        "java <word>:<n>",
    ] {
        keyspace.add_keys(200, family);
    }
}

#[test]
fn no_rule_for_bare_ids_covers_a_current_or_future_key_of_another_family() {
    let seed_count = get_seed_count();
    let (mut failures, mut rule_count) = (Vec::new(), 0);
    let id_formats = [&ID_FORMATS[..], &["raw16", "raw8"]].concat();
    for seed in 0..seed_count {
        let (mut keyspace, mut rng) = (Keyspace::new(seed), Rng::with_seed(seed));
        let encoding = if rng.u8(..5) == 0 { "java " } else { "" };
        for id_format in rng.choose_multiple(&id_formats, 1 + seed as usize % 3) {
            let (family, count) = (format!("{encoding}<{id_format}>"), rng.usize(20..300));
            keyspace
                .add_keys(count, &family)
                .with_ttl(DAY)
                .add_keys(count * rng.usize(..2), family);
        }
        keyspace.add_keys(rng.usize(..2), "feed:global").add_keys(rng.usize(..2), "2024:revenue");
        let report = keyspace.run_audit();
        let audited_keys = keyspace.keys.clone();
        // Two id formats may overlap, as decimal and hex do, so only the keys without ids remain.
        keyspace.keys.retain(|_, key| !key.family.contains(&b'<'));
        add_future_keys(&mut keyspace);
        let is_bare_id_shape =
            |shape: &&Shape| audited_keys[&(0, shape.sample.clone())].family.contains(&b'<');
        for shape in report.unruled_shapes.iter().filter(is_bare_id_shape) {
            rule_count += u64::from(shape.rule.is_some());
            if let Some(((_, name), _)) = keyspace.find_covered_keys(shape).first() {
                let family = audited_keys[&(0, shape.sample.clone())].family.escape_ascii();
                failures.push(format!(
                    "seed {seed} {family} {}: {:?} covers {}",
                    shape.keys,
                    shape.rule,
                    name.escape_ascii()
                ));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(rule_count > seed_count / 2, "{rule_count} rules for {seed_count} keyspaces");
}

#[test]
fn an_audit_needs_at_most_one_count_pass_and_one_verify_pass() {
    for seed in 0..get_seed_count().min(20) {
        let (_, pass_counts) = generate_keyspace(seed).0.run_passes(Options::default(), 0);
        assert!(matches!(pass_counts, [1 | 2, 1, 0 | 1]), "seed {seed}: {pass_counts:?}");
    }
}
