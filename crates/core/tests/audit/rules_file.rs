//! The rules file of `--emit-rules`.

use crate::keyspace::*;

/// Returns the file's rules, and those that it has commented out. Fails if it is not valid.
fn emit_rules(definition: &str, audited_rules: &str) -> Vec<String> {
    let text =
        Keyspace::from_definition(definition).run_audit_with_rules(audited_rules).to_rules_file();
    parse_policy(&text);
    let (_, sections) = text.split_once("\n\n").unwrap();
    sections
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("##"))
        .map(String::from)
        .collect()
}

const MIXED_KEYSPACE: &str =
    "50 string cache:<n>\n50 string cache:<n> ttl=1h\n50 hash rq:job:<uuid>\n50 string user:<n>";

#[test]
fn leaks_get_audit_rules_and_kept_shapes_get_exemptions() {
    let expected = ["cache:* audit ttl 1h", "rq:job:* exempt", "# user:* audit"];
    assert_eq!(emit_rules(MIXED_KEYSPACE, ""), expected);
}

#[test]
fn audited_rules_stay_and_only_an_audit_rule_is_replaced() {
    assert_eq!(
        emit_rules(MIXED_KEYSPACE, "* audit type any; cache:* audit; cache:7 exempt"),
        [
            "* audit type any",
            "cache:7 exempt",
            "cache:* audit ttl 1h",
            "rq:job:* exempt",
            "# user:* audit"
        ]
    );
    assert_eq!(
        emit_rules(MIXED_KEYSPACE, "* repair ttl 1d type any; rq:job:* repair ttl 1d type hash"),
        ["* repair ttl 1d type any", "rq:job:* repair ttl 1d type hash", "# rq:job:* exempt"]
    );
}

#[test]
fn leaks_of_two_types_with_one_pattern_share_a_rule() {
    let definition = "50 string cache:<n>\n50 string cache:<n> ttl=1h\n50 hash cache:<uuid>\n50 hash cache:<uuid> ttl=1d";
    assert_eq!(emit_rules(definition, ""), ["cache:* audit ttl 1d type string,hash"]);
}

#[test]
fn no_exemption_hides_a_leak() {
    let rules =
        emit_rules("50 hash horizon:<n>\n1 string horizon:job_id\n900 zset horizon:<letters>", "");
    assert_eq!(
        rules,
        [
            "horizon:[0-9]* audit ttl 1h type hash renew",
            "# horizon:* exempt",
            "horizon:job_id exempt"
        ]
    );
}

#[test]
fn key_names_cannot_add_a_rule() {
    let definition = r"1 set _kombu.binding.a\x0a\x2a\x20repair\x20ttl\x201s\x3b\x20#".to_string()
        + "\n1 string b\\x0d\\x2a\\x20exempt";
    let text = Keyspace::from_definition(&definition).run_audit().to_rules_file();
    let policy = parse_policy(&text);
    assert!(policy.rules().count() == 1 && policy.find_rule(0, b"other").is_none(), "{text}");
}
