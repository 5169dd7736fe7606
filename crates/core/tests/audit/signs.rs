//! The signs that depend on idle times, the server, or the observations of `audit` rules.

use safestr_core::audit::{Advice, Options, ServerInfo, Sign};
use safestr_core::policy::observation::{Behavior, Observation};
use safestr_core::types::KeyType;

use crate::keyspace::*;

/// Returns the advice and the evidence codes of the shape with `pattern`.
fn classify_shape(keyspace: &Keyspace, options: Options, pattern: &str) -> String {
    let report = keyspace.run_passes(options, 0).0;
    let shape = find_shape(&report, pattern);
    let codes: Vec<_> = shape.evidence.iter().map(|sign| sign.code()).collect();
    format!("{}: {}", shape.advice.as_str(), codes.join(" "))
}

fn create_aged_keyspace(definition: &str) -> Keyspace {
    let mut keyspace = Keyspace::from_definition(definition);
    keyspace.idle_times = IdleTimes::UpTo60Days;
    keyspace
}

fn create_observation(behavior: Behavior, key: &str, count: u64) -> Observation {
    Observation { behavior, db: 0, key_type: KeyType::String, key: key.as_bytes().into(), count }
}

#[test]
fn persistent_keys_in_use_are_no_leak() {
    for (persistent_keys, expected) in [
        ("300 string session:<md5>", "leak: mostly-ttl disposable-name long-idle"),
        ("300 string session:<md5> idle=10m", "unknown: mostly-ttl disposable-name in-use"),
        ("300 string session:<md5> idle=7d", "unknown: mostly-ttl disposable-name in-use"),
        (
            "260 string session:<md5>\n40 string session:<md5> idle=1m",
            "unknown: mostly-ttl disposable-name long-idle in-use",
        ),
    ] {
        let keyspace =
            create_aged_keyspace(&format!("900 string session:<md5> ttl=1h\n{persistent_keys}"));
        assert_eq!(classify_shape(&keyspace, create_options(), "session:*"), expected);
    }
}

#[test]
fn short_idle_times_show_use_only_after_a_long_uptime() {
    for (uptime, other_ttl, expected) in [
        ("3600", "10m", "leak: mostly-ttl short-lived-name"),
        ("864000", "10m", "unknown: mostly-ttl short-lived-name in-use"),
        // Equal TTLs show that the keys have just been imported.
        ("864000", "1h", "leak: mostly-ttl short-lived-name"),
    ] {
        let keyspace = Keyspace::from_definition(&format!(
            "45 string sess:<n> ttl=1h\n45 string sess:<n> ttl={other_ttl}\n30 string sess:<n>"
        ));
        let server =
            ServerInfo::from_fields(|name| (name == "uptime_in_seconds").then(|| uptime.into()));
        assert_eq!(
            classify_shape(&keyspace, Options { server, ..create_options() }, "sess:*"),
            expected
        );
    }
}

#[test]
fn idle_times_are_no_sign_where_they_ignore_reads_or_are_unavailable() {
    let mut keyspace = create_aged_keyspace("300 string cache:<n>");
    assert_eq!(
        keyspace.run_audit().unruled_shapes[0].rule.as_deref(),
        Some("cache:* audit ttl 31d")
    );
    let replica_options = Options { is_replica: true, ..create_options() };
    assert_eq!(classify_shape(&keyspace, replica_options, "cache:*"), "unknown: disposable-name");
    let [lru_shard, lrm_shard] = ["volatile-lru", "allkeys-lrm"].map(create_server_info);
    let lrm_options = Options { server: lru_shard.merge_shard(lrm_shard), ..create_options() };
    assert_eq!(classify_shape(&keyspace, lrm_options, "cache:*"), "unknown: disposable-name");
    keyspace.idle_times = IdleTimes::Unavailable;
    assert_eq!(classify_shape(&keyspace, create_options(), "cache:*"), "unknown: disposable-name");
}

#[test]
fn keys_in_use_are_no_leak_of_a_library_that_only_a_generic_name_identifies() {
    let keyspace = create_aged_keyspace("300 list <uuid> idle=1d\n1 set _kombu.binding.celery");
    assert_eq!(keyspace.run_audit().unruled_shapes[0].advice, Advice::Unknown);
}

#[test]
fn a_permanent_word_among_word_ids_prevents_a_leak() {
    let mut keyspace =
        create_aged_keyspace("900 string cache:<letters>:v\n900 string cache:<letters>:v ttl=1h");
    assert_eq!(keyspace.run_audit().unruled_shapes[0].advice, Advice::Leak);
    let shape = &keyspace.add_keys(1, "cache:bans:v").run_audit().unruled_shapes[0];
    assert!(
        shape.advice == Advice::Unknown && shape.evidence.contains(&Sign::MixedNames),
        "{shape:?}"
    );
}

#[test]
fn an_observation_applies_to_the_shape_of_its_key() {
    let keyspace = Keyspace::from_definition(
        "90 string a:<n>:cache\n90 string a:<n>:cache ttl=1h\n90 string a:<n>:hits\n90 string a:<n>:hits ttl=1h\n\
         90 string a:<n>:plan\n90 string a:<n>:plan ttl=1h",
    );
    let observations = vec![
        create_observation(Behavior::Persisted, "a:999:cache", 1),
        create_observation(Behavior::Recreated, "a:7:hits", 3),
        create_observation(Behavior::Recreated, "a:7:plan", 1),
        Observation { db: 1, ..create_observation(Behavior::Persisted, "a:7:plan", 9) },
    ];
    for (pattern, expected) in [
        ("a:*:cache", "keep: some-ttl disposable-name persisted"),
        ("a:*:hits", "leak: some-ttl recreated"),
        ("a:*:plan", "unknown: some-ttl"),
    ] {
        let options = Options { observations: observations.clone(), ..create_options() };
        assert_eq!(classify_shape(&keyspace, options, pattern), expected);
    }
}

#[test]
fn nothing_is_a_leak_if_the_observations_could_not_be_read() {
    let keyspace = Keyspace::from_definition("90 string celery-task-meta-<uuid>");
    let options = Options { has_unread_observations: true, ..create_options() };
    assert_eq!(
        classify_shape(&keyspace, options, "celery-task-meta-*"),
        "unknown: library-leak unread-observations"
    );
}
