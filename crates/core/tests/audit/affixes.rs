//! Keys with a literal affix that the id format of another shape also permits.

use safestr_core::audit::{Advice, Options, Shape};

use crate::keyspace::*;

/// Asserts that `affix_family` is a separate shape, whether or not the sample contains its keys.
fn assert_separate_shape(parent_family: &str, affix_family: &str, counts: &[(usize, usize)]) {
    for (&(parent_count, affix_count), seed) in counts.iter().zip(1..) {
        let mut keyspace = Keyspace::new(seed);
        keyspace
            .add_keys(parent_count, parent_family)
            .with_ttl(MINUTE)
            .add_keys(parent_count, parent_family)
            .add_keys(affix_count, affix_family);
        let affix_count = keyspace.count_keys(affix_family.as_bytes()) as u64;
        let report = keyspace.run_audit();
        keyspace.assert_rule_isolation(&report);
        let has_affix =
            |shape: &&Shape| *keyspace.get_sample_key(shape).family == *affix_family.as_bytes();
        let shapes = report.unruled_shapes.iter().filter(has_affix);
        let shapes: Vec<_> = shapes.map(|shape| (shape.keys, shape.advice)).collect();
        assert_eq!(
            shapes,
            [(affix_count, Advice::Unknown)],
            "{affix_family} with {parent_count} parent keys"
        );
    }
}

#[test]
fn an_affix_at_an_unusual_separator_is_a_subshape_at_any_frequency() {
    for (parent_family, affix_family) in [
        ("page:/p/<n>", "page:/p/<n>_rank"),
        ("page:/blog/<slug>", "page:/blog/<slug>_owner"),
        ("etag:https://example.com/<letters>:v2", "etag:https://example.com/<letters>#pin:v2"),
        ("otp:<first>.<last><n>@<host>", "otp:seed_<first>.<last><n>@<host>"),
    ] {
        assert_separate_shape(
            parent_family,
            affix_family,
            &[(200, 3), (200, 150), (15_000, 3), (15_000, 60)],
        );
    }
}

#[test]
fn one_key_with_a_metadata_word_is_a_separate_shape() {
    for (parent_family, affix_family) in [
        ("page:/p/<n>", "page:/p/<n>_views"),
        ("otp:<letters>@<host>", "otp:secret_<letters>@<host>"),
        ("cart:<letters>", "cart:template"),
    ] {
        assert_separate_shape(parent_family, affix_family, &[(200, 1), (15_000, 1)]);
    }
}

#[test]
fn an_affix_at_a_common_separator_is_a_subshape_if_its_ttls_differ() {
    for (parent_family, affix_family) in [
        ("page:/<word>/<letters>", "page:/<word>/<letters>/rank"),
        ("page:/blog/<slug>", "page:/blog/<slug>-owner"),
        ("otp:<letters>_<last>@<host>", "otp:seed_<letters>_<last>@<host>"),
        ("cart:<letters>_<letters>", "cart:<letters>_<letters>_saved"),
    ] {
        assert_separate_shape(parent_family, affix_family, &[(400, 40), (10_000, 1_000)]);
    }
}

#[test]
fn expiring_locks_do_not_classify_the_locked_keys_as_a_leak() {
    for (lock_family, affix_count) in [("doc:/d/<n>_busy", 3), ("doc:/d/<n>/busy", 300)] {
        let mut keyspace = Keyspace::new(1);
        keyspace.add_keys(20_000, "doc:/d/<n>").with_ttl(MINUTE).add_keys(affix_count, lock_family);
        let shape = &keyspace.run_audit().unruled_shapes[0];
        assert_eq!((shape.keys, shape.advice), (20_000, Advice::Unknown), "{lock_family}");
    }
}

#[test]
fn irregular_urls_stay_in_their_shape_without_an_extra_pass() {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .add_keys(9_000, "page:/blog/<slug>")
        .with_ttl(MINUTE)
        .add_keys(9_000, "page:/blog/<slug>");
    for path in ["users/sign_in", "about_us", "sitemap.xml", "a/index.html", "b/index.html"] {
        keyspace.add_keys(1, format!("page:/{path}"));
    }
    keyspace.add_keys(5, "page:/p/<n>_print").with_ttl(MINUTE).add_keys(5, "page:/p/<n>_print");
    let (report, pass_counts) = keyspace.run_passes(Options::default(), 0);
    let rules: Vec<_> = report.unruled_shapes.iter().map(|shape| shape.rule.as_deref()).collect();
    assert_eq!(rules, [Some("page:* audit ttl 1m")]);
    assert_eq!(pass_counts[1..], [1, 0]);
}

#[test]
fn compound_words_and_frequent_words_are_not_subshapes() {
    for (parent_family, affix_family, affix_count, expected_rule) in [
        ("api:/users/<n>", "api:/users/<n>/line_items", 500, "api:* audit"),
        ("api:/users/<n>", "api:/users/<n>/payment-methods", 3, "api:* audit"),
        ("page:/p/<n>", "page:/c/<n>?sort=price_desc", 100, "page:* audit"),
        ("otp:<letters>@<host>", "otp:no-reply@<letters>.com", 50, "otp:* audit"),
        ("page:/blog/<slug>", "page:/blog/<slug>-review", 1_000, "page:* audit"),
    ] {
        let mut keyspace = Keyspace::new(1);
        let report =
            keyspace.add_keys(5_000, parent_family).add_keys(affix_count, affix_family).run_audit();
        let rules: Vec<_> =
            report.unruled_shapes.iter().map(|shape| shape.rule.as_deref()).collect();
        assert_eq!(rules, [Some(expected_rule)], "{affix_family}");
    }
}

#[test]
fn a_subshape_is_not_split_again() {
    let mut keyspace = Keyspace::new(1);
    for index in 0..81 {
        let words = [1, 3, 9, 27].map(|divisor| ["red", "silk", "small"][index / divisor % 3]);
        keyspace.add_keys(60, format!("page:/p/<base62>-{}", words.join("-")));
    }
    let report = keyspace.run_audit();
    assert_eq!(
        report.unruled_shapes.iter().map(|shape| shape.keys).collect::<Vec<_>>(),
        [1_620; 3]
    );
}

#[test]
fn common_affixes_are_not_subshapes_and_do_not_displace_a_rare_one() {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .with_ttl(MINUTE)
        .add_keys(5_000, "page:/p/<n>")
        .add_keys(5_000, "page:/p/<n>")
        .add_keys(5, "page:/p/<n>_rank");
    keyspace
        .with_ttl(MINUTE)
        .add_keys(3_000, "api:/u/<n>")
        .with_ttl(MINUTE)
        .add_keys(3_000, "api:/u/<n>/line_items");
    for family in ["doc:/d/<n>", "doc:/d/<n>_print"] {
        keyspace.with_ttl(MINUTE).add_keys(1_500, family).add_keys(1_500, family);
    }
    let report = keyspace.run_audit();
    let key_counts: Vec<_> = report.unruled_shapes.iter().map(|shape| shape.keys).collect();
    assert_eq!(key_counts, [10_000, 6_000, 5]);
}

#[test]
fn a_shape_gets_no_rule_if_the_catalog_has_no_capacity_for_its_subshape() {
    let mut keyspace = Keyspace::new(1);
    keyspace.with_ttl(MINUTE).add_keys(10_000, "page:/p/<n>").add_keys(10_000, "page:/p/<n>");
    keyspace.add_keys(5, "page:/p/<n>_rank");
    for index in 0..1_296 {
        let select_word =
            |divisor: usize| ["ash", "elm", "fir", "oak", "yew", "lime"][index / divisor % 6];
        keyspace.add_keys(1, [1, 6, 36, 216].map(select_word).join(":"));
    }
    let shape = &keyspace.run_audit().unruled_shapes[0];
    assert!(shape.rule.is_none() && shape.reason.contains("another shape"), "{shape:?}");
    assert_eq!(keyspace.run_audit_with_match("page:*").unruled_shapes[0].keys, 20_000);
}

#[test]
fn a_rule_excludes_the_subshape_or_the_reason_names_it() {
    let mut keyspace = Keyspace::new(1);
    keyspace.add_keys(30_000, "page:/p/<n>").add_keys(3, "page:/p/<n>_rank");
    let shape = &keyspace.run_audit().unruled_shapes[0];
    assert_eq!(shape.rule.as_deref(), Some("page:*[0-9] audit"));
    assert!(!shape.reason.contains("misses"), "{}", shape.reason);

    let mut keyspace = Keyspace::new(1);
    keyspace.add_keys(30_000, "page:/p/<letters>").add_keys(3, "page:/p/<letters>_rank");
    let shape = &keyspace.run_audit().unruled_shapes[0];
    assert!(shape.rule.is_none() && shape.reason.contains("'page:<id>_rank'"), "{shape:?}");
    assert_eq!(
        keyspace.run_audit_with_rules("page:*_rank exempt").unruled_shapes[0].rule.as_deref(),
        Some("page:* audit")
    );
}
