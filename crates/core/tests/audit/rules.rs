//! Proposals and previews under an active policy.

use safestr_core::audit::{Advice, Audit, Options, Pass, ShapeLimit, Step};
use safestr_core::policy::glob::Glob;
use safestr_core::types::KeyType::{self, Hash, Other, Set};

use crate::keyspace::*;

#[test]
fn the_preview_lists_the_rarest_shape_first() {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .add_keys(20_000, "sess:<base64url>")
        .add_keys(1, "sess:counter")
        .with_ttl(9 * DAY)
        .add_keys(30, "sess:<n>:csrf");
    keyspace
        .with_ttl(MINUTE)
        .add_keys(5, "sess:<n>:lock")
        .with_type(Set)
        .add_keys(1, "sess:online");
    let report = keyspace.run_audit_with_rules("sess:* repair ttl 1h max 1d");
    let rule = &report.rules[0];
    let counts = [
        rule.keys,
        rule.no_ttl_count,
        rule.over_max_count,
        rule.other_type,
        rule.expiring_count,
        rule.bytes,
    ];
    assert_eq!(counts, [20_037, 20_001, 30, 1, 35, 2_000_100]);
    let changes: Vec<_> = rule
        .shapes
        .iter()
        .map(|preview| (&*preview.shape.masked_sample, preview.changed_count))
        .collect();
    assert_eq!(changes, [("sess:counter", 1), ("sess:<id>:csrf", 30), ("sess:<id>", 20_000)]);
}

#[test]
fn the_preview_counts_omitted_shapes() {
    let mut keyspace = Keyspace::new(1);
    (1..=60).for_each(|db| _ = keyspace.with_db(db).add_keys(db as usize, "k:<n>"));
    let mut report = keyspace.run_audit_with_rules("k:* audit");
    for (shape_limit, expected_count) in
        [(None, 50), (Some(ShapeLimit(3)), 50), (Some(ShapeLimit::ALL), 60)]
    {
        report.shape_limit = shape_limit;
        let (_, previews, omitted_count) = report.iter_previews().next().unwrap();
        assert!(previews.iter().map(|preview| preview.shape.keys).eq(1..=expected_count));
        assert_eq!(omitted_count, 60 - expected_count);
    }
}

#[test]
fn keys_of_a_type_that_their_rule_excludes_are_unruled() {
    let mut keyspace = Keyspace::new(1);
    keyspace.with_type(Hash).add_keys(1_000, "cart:<n>");
    let report = keyspace.run_audit_with_rules("cart:* audit");
    assert_eq!(
        report.unruled_shapes[0].rule.as_deref(),
        Some("cart:* audit ttl 30d type hash renew")
    );

    for rules in ["cart:* repair ttl 1h", "cart:[0-9]* repair ttl 1h; cart:* repair ttl 1h"] {
        let shape = &keyspace.run_audit_with_rules(rules).unruled_shapes[0];
        assert_eq!((shape.persistent_count, &shape.rule), (1_000, &None), "{rules}");
        assert!(shape.reason.contains("its type excludes hash;"), "{}", shape.reason);
    }
}

#[test]
fn a_proposal_overrides_no_enforcing_rule_for_another_shape() {
    let mut keyspace = Keyspace::new(1);
    keyspace.with_type(Hash).add_keys(100, "myapp:<n>").add_keys(1, "myapp:job:lock");
    let shape = &keyspace.run_audit_with_rules("*:lock reject ttl 30s").unruled_shapes[0];
    assert_eq!(shape.pattern, "myapp:[0-9]*");
    assert!(shape.reason.contains("this overrides '*:lock reject';"), "{}", shape.reason);
}

#[test]
fn exempting_the_conflicting_key_enables_a_rule() {
    let mut keyspace = Keyspace::new(1);
    keyspace.add_keys(500, "cart:<letters>").add_keys(1, "cart:counter");
    let shape = &keyspace.run_audit().unruled_shapes[0];
    assert!(shape.rule.is_none() && shape.reason.contains("'cart:counter'"), "{shape:?}");
    let report = keyspace.run_audit_with_rules("cart:counter exempt");
    assert_eq!(report.unruled_shapes[0].rule.as_deref(), Some("cart:* audit"));
}

#[test]
fn no_proposal_overrides_an_exemption() {
    let mut keyspace = Keyspace::new(1);
    keyspace.with_ttl(DAY).add_keys(100, "app:ban:<n>").add_keys(100, "app:ban:<n>");
    assert_eq!(keyspace.run_audit_with_rules("app:* exempt").expiring_shapes[0].rule, None);
}

#[test]
fn a_rule_covers_no_key_that_match_or_db_excludes() {
    let mut keyspace = Keyspace::new(1);
    keyspace.add_keys(100, "k:<n>").add_keys(1, "k:seq").with_db(2).add_keys(9, "k:<n>");
    let options = Options {
        match_pattern: Some(Glob::new(b"k:[^s]*")),
        db_filter: Some(0),
        ..Options::default()
    };
    let report = keyspace.run_passes(options, 0).0;
    assert_eq!(
        (report.keys, report.unruled_shapes[0].rule.as_deref()),
        (100, Some("k:[0-9]* audit db 0"))
    );
}

#[test]
fn match_changes_no_advice() {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .with_type(KeyType::List)
        .add_keys(1, "emails")
        .with_type(KeyType::Set)
        .add_keys(1, "_kombu.binding.emails");
    keyspace
        .with_type(KeyType::Hash)
        .add_keys(50, "shop:mail:<n>")
        .with_type(KeyType::Hash)
        .add_keys(1, "shop:mail:meta");
    keyspace.add_keys(1, "shop:mail:id").with_type(KeyType::Stream).add_keys(1, "shop:mail:events");
    keyspace
        .with_ttl(300 * 24 * 60 * MINUTE)
        .add_keys(100, "c:<sha1>:item")
        .with_type(Set)
        .add_keys(30, "c:<md5>:standard_ref");
    keyspace.with_type(Hash).add_keys(50, "horizon:<n>").add_keys(1, "horizon:job_id");
    let find_first_shape =
        |pattern: &str| keyspace.run_audit_with_match(pattern).unruled_shapes.remove(0);
    for pattern in ["emails*", "shop:mail:[0-9]*"] {
        let shape = find_first_shape(pattern);
        assert_eq!((shape.advice.as_str(), shape.rule), ("keep", None), "{pattern}");
    }
    assert!(find_first_shape("*_ref").rule.unwrap().ends_with("audit ttl 365d type set renew"));
    assert_eq!(find_first_shape("horizon:[0-9]*").advice, Advice::Leak);
}

#[test]
fn a_key_created_before_the_last_pass_is_not_covered() {
    for insertion_pass in [Pass::Count, Pass::Verify] {
        let mut keyspace = Keyspace::new(1);
        keyspace.add_keys(100, "k:<n>");
        // Under MATCH, a late shape always requires a verify pass.
        let mut audit =
            Audit::new(Options { match_pattern: Some(Glob::new(b"k:*")), ..Options::default() });
        let report = loop {
            match audit.run_step() {
                Step::Continue => {}
                Step::Done(report) => break report,
                Step::Scan(pass) => {
                    if pass == Pass::Count {
                        keyspace.add_keys(20, "k:<n>:late");
                    }
                    if pass == insertion_pass {
                        keyspace.add_keys(1, "k:seq").add_keys(1, "k:all:late");
                    }
                    keyspace.scan_keys(&mut audit, 0);
                }
            }
        };
        assert_eq!(find_shape(&report, "k:[0-9]*:late").keys, 20);
        assert_eq!(find_shape(&report, "k:*[0-9]").keys, 100);
    }
}

#[test]
fn a_proposed_rule_parses_for_any_key_name() {
    for name in ["ttl", "db", "ends:", "#x", "a b;c", "\"q\"", "*", "a\\b[", "\u{a0}x", "\0"] {
        let mut keyspace = Keyspace::new(1);
        keyspace.add_keys(1, name).add_keys(1, "other");
        assert_eq!(keyspace.expect_leak_rules(name).len(), 1, "{name}");
    }
    let mut keyspace = Keyspace::new(1);
    keyspace
        .add_keys(1, "")
        .with_type(Other)
        .add_keys(9, "doc:<n>")
        .with_ttl(i64::MAX)
        .add_keys(1, "far:<n>")
        .add_keys(1, "far:<n>");
    let report = keyspace.run_audit();
    keyspace.assert_rule_isolation(&report);
    assert_eq!(
        find_shape(&report, "doc:*").rule.as_deref(),
        Some("doc:* audit ttl 30d type any renew")
    );
    // `type any` would also cover this string.
    assert_eq!(
        keyspace.add_keys(1, "doc:seq").expect_leak_rules("doc:<n>"),
        ["doc:[0-9]* audit ttl 30d type any renew"]
    );
}

#[test]
fn an_index_gets_its_ttl_from_the_strings_under_its_key_prefix() {
    for (key_type, index_family, entry_family) in [
        (Set, "laravel:<md5>:standard_ref", "laravel:<sha1>:post"),
        (Set, "shop_cache_<md5>:standard_ref", "shop_cache_<sha1>:post"),
    ] {
        let mut keyspace = Keyspace::new(1);
        let expected = keyspace
            .with_type(key_type)
            .add_keys(300, index_family)
            .expect_leak_rules(index_family);
        keyspace
            .with_ttl(1_825 * DAY)
            .add_keys(1, "license")
            .with_ttl(1_825 * DAY)
            .add_keys(700, "stat:failed:<date>");
        keyspace.with_db(1).with_ttl(1_825 * DAY).add_keys(1, entry_family);
        assert_eq!(keyspace.expect_leak_rules(index_family), expected);
        let rules =
            keyspace.with_ttl(300 * DAY).add_keys(1, entry_family).expect_leak_rules(index_family);
        assert!(rules[0].contains(" ttl 365d "), "{rules:?}");
    }
}

#[test]
fn an_index_with_no_key_prefix_gets_no_rule_if_any_string_outlives_it() {
    let (mut keyspace, index_family) = (Keyspace::new(1), "<md5>:standard_ref");
    keyspace.with_type(Set).add_keys(300, index_family).with_ttl(DAY).add_keys(300, "<sha1>:post");
    assert!(keyspace.expect_leak_rules(index_family)[0].ends_with(" audit ttl 30d type set renew"));
    let shape =
        &keyspace.with_ttl(1_825 * DAY).add_keys(1, "license").run_audit().unruled_shapes[0];
    assert!(shape.rule.is_none() && shape.reason.contains("1825d"), "{shape:?}");
}

#[test]
fn an_index_gets_no_rule_if_a_ttl_may_let_it_be_evicted() {
    let keyspace = Keyspace::from_definition("300 set laravel:<md5>:standard_ref");
    for (server, expected_advice, has_rule) in [
        (create_server_info("allkeys-lru"), Advice::Leak, true),
        (create_server_info("volatile-lru"), Advice::Keep, false),
        (Default::default(), Advice::Leak, false),
    ] {
        let shape =
            &keyspace.run_passes(Options { server, ..create_options() }, 0).0.unruled_shapes[0];
        assert_eq!((shape.advice, shape.rule.is_some()), (expected_advice, has_rule), "{shape:?}");
    }
}

#[test]
fn an_index_of_an_unknown_library_gets_no_rule() {
    let report =
        Keyspace::from_definition("300 set shop:tag:<n>\n300 zset idx:price:<n>").run_audit();
    let rows: Vec<_> =
        report.unruled_shapes.iter().map(|shape| (shape.advice, &shape.rule)).collect();
    assert_eq!(rows, [(Advice::Unknown, &None); 2]);
}

#[test]
fn the_rule_for_a_library_leak_excludes_the_future_keys_of_that_library() {
    for id_format in ["n", "uuid"] {
        let mut keyspace = Keyspace::from_definition(&format!(
            "300 hash horizon:<{id_format}>\n1 zset horizon:recent_jobs"
        ));
        let report = keyspace.run_audit();
        keyspace.with_type(KeyType::Hash).add_keys(1, "horizon:queue:default");
        assert_eq!(keyspace.find_covered_keys(&report.unruled_shapes[0]).len(), 300);
    }
}
