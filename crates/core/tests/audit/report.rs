//! The report's statistics, and the number of passes that it requires.

use safestr_core::audit::{NextStep, Options};
use safestr_core::types::KeyType::{Hash, List, Set};

use crate::keyspace::*;

fn create_mixed_keyspace() -> Keyspace {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .with_bytes(900)
        .add_keys(3_000, "thumb:<md5>")
        .with_ttl(MINUTE - 1)
        .add_keys(2_000, "sess:<base64url>");
    keyspace
        .add_keys(500, "sess:<base64url>")
        .with_type(Hash)
        .add_keys(900, "user:<name>")
        .add_keys(20, "config:<nth>");
    keyspace
        .with_type(List)
        .with_bytes(39 << 20)
        .add_keys(1, "backlog")
        .with_type(Set)
        .with_ttl(DAY)
        .with_bytes(9 << 20)
        .add_keys(1, "online");
    keyspace
}

#[test]
fn shapes_and_keys_are_ranked_by_memory() {
    let report = create_mixed_keyspace().run_audit();
    let patterns: Vec<_> = report.unruled_shapes.iter().map(|shape| &*shape.pattern).collect();
    assert_eq!(patterns, ["backlog", "thumb:*", "user:*", "sess:*", "config:*"]);
    let expiring_shapes: Vec<_> = report
        .expiring_shapes
        .iter()
        .map(|shape| (&*shape.pattern, shape.expiring_bytes))
        .collect();
    assert_eq!(expiring_shapes, [("online", 9 << 20), ("sess:*", 200_000)]);
    let largest_keys: Vec<_> = report.largest_keys.iter().map(|key| &*key.masked_key).collect();
    assert_eq!(largest_keys, [&["backlog", "online"], &["thumb:<id>"; 8][..]].concat());

    let sessions = find_shape(&report, "sess:*");
    assert_eq!((sessions.keys, sessions.persistent_count, sessions.bytes), (2_500, 500, 50_000));
    assert_eq!((sessions.ttl, sessions.median_idle_seconds), (Some(MINUTE - 1), Some(37)));
    assert_eq!(report.find_next_step(), Some(NextStep::AddRule(sessions)));
}

#[test]
fn the_report_is_independent_of_the_scan_order() {
    let keyspace = create_mixed_keyspace();
    let audit_in_order = |seed| {
        let options = Options { policy: parse_policy("*:* audit"), ..Options::default() };
        keyspace.run_passes(options, seed).0.to_value()
    };
    assert!((1..4).all(|seed| audit_in_order(seed) == audit_in_order(0)));
}

#[test]
fn a_hash_with_field_ttls_is_not_persistent() {
    let mut keyspace = Keyspace::new(1);
    keyspace.with_type(Hash).with_field_ttl().add_keys(100, "tokens:<n>");
    let report =
        keyspace.run_passes(Options { may_have_field_ttls: true, ..Options::default() }, 0).0;
    assert_eq!((report.keys, report.persistent_count, report.unruled_shapes.len()), (100, 0, 0));
}

#[test]
fn sizes_include_names_where_the_server_omits_them() {
    let mut keyspace = Keyspace::new(1);
    keyspace.add_keys(1, "k".repeat(62));
    let report =
        keyspace.run_passes(Options { usage_omits_names: true, ..Options::default() }, 0).0;
    assert_eq!(report.persistent_bytes, 164);
}

#[test]
fn a_large_keyspace_needs_one_full_pass_and_includes_rare_shapes() {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .add_keys(150_000, "thumb:<n>")
        .add_keys(1, "thumb:seq")
        .with_bytes(5_000)
        .add_keys(3, "thumb:<uuid>:raw");
    let (report, pass_counts) = keyspace.run_passes(Options::default(), 0);
    assert_eq!(pass_counts, [1, 1, 0]);
    let rows: Vec<_> =
        report.unruled_shapes.iter().map(|shape| (&*shape.pattern, shape.keys)).collect();
    assert_eq!(rows, [("thumb:*[0-9]", 150_000), ("thumb:*:raw", 3), ("thumb:seq", 1)]);
    assert!(report.unruled_shapes[0].bytes.abs_diff(15_000_000) < 300_000);
}

#[test]
fn a_shape_is_found_among_random_names() {
    let (mut keyspace, mut rng) = (Keyspace::new(1), fastrand::Rng::with_seed(1));
    for _ in 0..8_000 {
        let name = (0..rng.usize(1..400)).map(|_| rng.u8(b' '..=b'~')).collect();
        keyspace.keys.insert((0, name), TestKey::default());
    }
    keyspace.add_keys(1_000, "leak:<n>");
    let report = keyspace.run_audit();
    assert_eq!(report.keys, keyspace.keys.len() as u64);
    assert_eq!(find_shape(&report, "leak:*").rule.as_deref(), Some("leak:* audit"));
}

#[test]
fn long_names_get_rules_and_the_text_fits_the_line_width() {
    let (mut keyspace, leak_family) =
        (Keyspace::new(1), format!("q:{}:page:<n>", "<md5>".repeat(20)));
    keyspace
        .add_keys(200, &leak_family)
        .with_bytes(10)
        .add_keys(1, "w".repeat(900))
        .with_type(Set)
        .add_keys(3, "é".repeat(60) + "<n>");
    assert_eq!(keyspace.expect_leak_rules(leak_family), ["q:*:page:* audit"]);
    for report in [
        keyspace.run_audit(),
        keyspace.run_audit_with_rules(&format!("w{} audit", "?".repeat(899))),
    ] {
        let lines = report.to_lines();
        assert!(lines.iter().all(|line| line.len() <= 95 && line.is_ascii()), "{lines:#?}");
    }
}

#[test]
fn a_late_shape_needs_a_verify_pass_only_if_it_may_match_an_early_one() {
    for (early_family, late_family, expected_verify_passes) in [
        ("k:<base36>", "k:<base36>:lock", 0),
        ("k:<email>", "k:<email>:lock", 0),
        ("k:<ip>", "k:<ip>:lock", 0),
        ("k:<letters>", "k:counter", 0),
        ("k:<n>:<md5>:lock", "k:<uuid>:lock", 1),
    ] {
        let mut keyspace = Keyspace::new(1);
        keyspace.add_keys(9_000, early_family).add_keys(1, late_family);
        let (report, pass_counts) = keyspace.run_passes(Options::default(), 0);
        keyspace.assert_rule_isolation(&report);
        assert_eq!(pass_counts[1..], [1, expected_verify_passes], "{late_family}");
    }
}

#[test]
fn a_late_key_that_is_a_prefix_of_a_shape_needs_no_verify_pass() {
    let mut keyspace = Keyspace::new(1);
    keyspace.add_keys(70_000, "order:<n>").with_db(1).add_keys(1, "other");
    // A sample pass ends before the last keys of the scan, so some of these are found late.
    for len in 1..="order".len() {
        keyspace.add_keys(1, &"order"[..len]);
    }
    for order_seed in 0..4 {
        let (_, [_, count_passes, verify_passes]) =
            keyspace.run_passes(create_options(), order_seed);
        assert_eq!([count_passes, verify_passes], [1, 0], "order_seed {order_seed}");
    }
}

#[test]
fn the_idle_histogram_shows_what_the_median_hides() {
    let mut keyspace =
        Keyspace::from_definition("5500 string doc:<n> idle=1s\n4500 string doc:<n> idle=9000d");
    keyspace.idle_times = IdleTimes::UpTo60Days;
    let shape = &keyspace.run_audit().unruled_shapes[0];
    let histogram = shape.idle_histogram.unwrap();
    assert_eq!((shape.median_idle_seconds, histogram.count_durations_from(0)), (Some(0), 10_000));
    assert!(histogram.count_durations_from(30 * DAY).abs_diff(4_500) < 700, "{histogram:?}");
    keyspace.idle_times = IdleTimes::Unavailable;
    assert_eq!(keyspace.run_audit().unruled_shapes[0].idle_histogram, None);
}

#[test]
fn the_text_for_many_libraries_and_shapes_fits_one_screen() {
    let definition = include_str!("labelled/libraries.txt").to_string()
        + include_str!("labelled/known-cases.txt");
    let mut keyspace = Keyspace::from_definition(&definition);
    keyspace.idle_times = IdleTimes::UpTo60Days;
    let lines = keyspace.run_audit().to_lines();
    let (_, other_lines) = lines.split_last().unwrap();
    assert!(
        lines.len() <= 50 && other_lines.iter().all(|line| line.len() <= 95),
        "{}",
        lines.join("\n")
    );
    let find_line = |suffix: &str| lines.iter().position(|line| line.ends_with(suffix)).unwrap();
    assert!(lines[1].starts_with("Recoverable: "));
    assert!(
        find_line(" leak") < find_line(" unknown") && find_line(" unknown") < find_line(" keep")
    );
}

#[test]
fn the_next_step_is_a_rule_or_else_a_question() {
    let mut keyspace = Keyspace::from_definition("900 string user:<n>");
    let get_last_line = |keyspace: &Keyspace, has_module| {
        keyspace
            .run_passes(Options { has_module, ..create_options() }, 0)
            .0
            .to_lines()
            .pop()
            .unwrap()
    };
    assert!(get_last_line(&keyspace, true).ends_with('?'));
    keyspace.add_keys(50, "cache:<n>").with_ttl(DAY).add_keys(50, "cache:<n>");
    assert_eq!(get_last_line(&keyspace, true), "SAFE.POLICY SET cache:* audit ttl 1d");
    assert_eq!(get_last_line(&keyspace, false), "safestr sweep ttl.rules <url> --dry-run");
    let report = keyspace.run_audit_with_rules("cache:* audit");
    assert!(
        matches!(report.find_next_step(), Some(NextStep::Sweep(shape)) if shape.pattern == "cache:*")
    );
}
