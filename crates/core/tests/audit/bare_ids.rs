//! Names with no literal word, where only the ids' alphabet and length can restrict a pattern.

use safestr_core::audit::Report;

use crate::keyspace::*;

fn collect_rules(report: &Report) -> Vec<String> {
    report.unruled_shapes.iter().filter_map(|shape| shape.rule.clone()).collect()
}

#[test]
fn two_digest_lengths_get_separate_rules_that_cover_no_named_key() {
    let mut keyspace = Keyspace::new(1);
    for family in ["<md5>", "<sha1>"] {
        keyspace.add_keys(50, family).with_ttl(DAY).add_keys(50, family);
    }
    keyspace
        .add_keys(1, "feed:global")
        .add_keys(1, "2024:revenue")
        .add_keys(1, "cache:homepage:rendered:fragment:2");
    let report = keyspace.run_audit();
    keyspace.assert_rule_isolation(&report);
    let expected = [32, 40].map(|width| format!("{} audit ttl 1d", "[0-9a-f]".repeat(width)));
    assert_eq!(collect_rules(&report)[..2], expected);
}

#[test]
fn a_rule_for_bare_ids_specifies_their_alphabet_and_length() {
    let repeat_hex = |width: usize| "[0-9A-Fa-f]".repeat(width);
    for (family, pattern) in [
        ("<md5>", "[0-9a-f]".repeat(32)),
        ("<uuid>", [8, 4, 4, 4, 12].map(repeat_hex).join("-")),
        ("<ulid>", "[0-9A-Z]".repeat(26)),
        (":1:<md5>", format!(":1:{}", "[0-9a-f]".repeat(32))),
        ("java <md5>", format!(r"\xac\xed\x00\x05t\x00?{}", "[0-9a-f]".repeat(32))),
        ("u<n>", "u[0-9]*".into()),
    ] {
        let report = Keyspace::new(1).add_keys(300, family).run_audit();
        assert_eq!(collect_rules(&report), [format!("{pattern} audit")], "{family}");
        assert!(report.to_lines().iter().all(|line| !line.contains("...")), "{family}");
    }
}

#[test]
fn bare_ids_get_no_rule_if_their_alphabet_and_length_match_other_names() {
    for family in ["<n>", "<letters>", "<base62>", "<raw16>", "<email>", "java <n>"] {
        let report = Keyspace::new(1).add_keys(300, family).run_audit();
        assert_eq!(collect_rules(&report), [""; 0], "{family}");
    }
}
