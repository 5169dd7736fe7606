//! Keyspaces from public reports and real libraries, in which a prefix rule would lose data.

use safestr_core::audit::Advice;
use safestr_core::types::KeyType::{Hash, List, Set, Stream, ZSet};

use crate::keyspace::*;

#[test]
fn sessions_are_separate_from_permanent_tenant_keys() {
    let (mut keyspace, leak_family) = (Keyspace::new(1), "t:<1-200>:sess:<md5>");
    keyspace.add_keys(4_000, leak_family).with_ttl(30 * MINUTE - 900).add_keys(2_000, leak_family);
    keyspace
        .with_type(Hash)
        .add_keys(200, "t:<n>:config")
        .add_keys(200, "t:<n>:invoice_seq")
        .add_keys(200, "t:<n>:plan");
    assert_eq!(keyspace.expect_leak_rules(leak_family), ["t:*:sess:* audit ttl 30m"]);
    let report = keyspace.run_audit();
    let advice: Vec<_> = report
        .unruled_shapes
        .iter()
        .map(|shape| (&*shape.pattern, shape.advice.as_str()))
        .collect();
    let other_keys =
        ["t:*:config", "t:*:invoice_seq", "t:*:plan"].map(|pattern| (pattern, "unknown"));
    assert_eq!(advice, [&[("t:*:sess:*", "leak")], &other_keys[..]].concat());
}

#[test]
fn different_suffixes_after_an_id_are_separate_shapes() {
    let mut keyspace = Keyspace::new(1);
    keyspace.add_keys(3_000, "user:<n>:feedcache").add_keys(3_000, "user:<n>:profile");
    assert_eq!(keyspace.expect_leak_rules("user:<n>:feedcache"), ["user:*:feedcache audit"]);
}

#[test]
fn celery_replies_are_a_leak_and_celery_queues_are_kept() {
    let (mut keyspace, leak_family) = (Keyspace::new(1), "<uuid>.reply.celery.pidbox");
    keyspace
        .with_type(List)
        .add_keys(1_500, leak_family)
        .with_type(List)
        .add_keys(1, "celery")
        .with_type(Hash)
        .add_keys(1, "unacked");
    keyspace.with_type(Set).add_keys(1, "_kombu.binding.reply.celery.pidbox");
    keyspace
        .with_type(List)
        .add_keys(1, "emails")
        .with_type(Set)
        .add_keys(1, "_kombu.binding.emails");
    assert_eq!(
        keyspace.expect_leak_rules(leak_family),
        ["*.reply.celery.pidbox audit ttl 1h type list renew"]
    );
    let report = keyspace.run_audit();
    assert_eq!(report.unruled_shapes[0].advice, Advice::Leak);
    assert!(
        report.unruled_shapes[1..]
            .iter()
            .all(|shape| shape.advice == Advice::Keep && shape.rule.is_none())
    );
}

#[test]
fn shapes_are_sorted_by_bytes_and_not_by_key_count() {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .with_type(List)
        .with_bytes(300_000)
        .add_keys(22, "<uuid>.reply.celery.pidbox")
        .add_keys(300, "flag:<n>");
    let largest_shape = &keyspace.run_audit().unruled_shapes[0];
    assert_eq!(
        (&*largest_shape.pattern, largest_shape.bytes),
        ("*.reply.celery.pidbox", 22 * 300_000)
    );
}

#[test]
fn per_minute_counters_under_five_digests_get_one_rule() {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .add_keys(5_000, "<5md5>:tpm:<HH-MM>")
        .add_keys(1, "schema_version")
        .add_keys(5, "<5md5>:spend");
    assert_eq!(keyspace.expect_leak_rules("<5md5>:tpm:<HH-MM>"), ["*:tpm:* audit"]);
}

#[test]
fn laravel_tag_sets_get_a_renew_rule() {
    let (mut keyspace, leak_family) = (Keyspace::new(1), "laravel:<md5>:standard_ref");
    keyspace.with_type(Set).add_keys(3_000, leak_family).add_keys(3_000, "laravel:tag:user<n>:key");
    keyspace.add_keys(1, "laravel:illuminate:queue:restart");
    assert_eq!(
        keyspace.expect_leak_rules(leak_family),
        ["laravel:*:standard_ref audit ttl 30d type set renew"]
    );
    assert_eq!(find_shape(&keyspace.run_audit(), "laravel:tag:user*:key").advice, Advice::Keep);

    keyspace.with_ttl(80 * DAY).add_keys(1, "laravel:report");
    assert_eq!(
        keyspace.expect_leak_rules(leak_family),
        ["laravel:*:standard_ref audit ttl 90d type set renew"]
    );
}

#[test]
fn a_rule_specifies_db_if_another_database_has_the_same_names() {
    let (mut keyspace, leak_family) = (Keyspace::new(1), "sess:<base64url>");
    keyspace
        .add_keys(3_000, leak_family)
        .with_ttl(DAY)
        .add_keys(1_000, leak_family)
        .with_db(3)
        .add_keys(500, leak_family);
    assert_eq!(keyspace.expect_leak_rules(leak_family), ["sess:* audit ttl 1d db 0"]);
    assert_eq!(keyspace.run_audit().unruled_shapes.len(), 2);
}

#[test]
fn java_serialized_names_get_a_rule() {
    let mut keyspace = Keyspace::new(1);
    keyspace.add_keys(12_000, "java token:<n>").add_keys(20, "java config:<nth>");
    assert_eq!(
        keyspace.expect_leak_rules("java token:<n>"),
        [r"\xac\xed\x00\x05t\x00?token:* audit"]
    );
    assert_eq!(keyspace.run_audit().unruled_shapes.len(), 2);
}

#[test]
fn bullmq_keys_are_kept_under_any_prefix() {
    for queue in ["bull:mail", "{shop}:mail"] {
        let mut keyspace = Keyspace::new(1);
        keyspace
            .with_type(Hash)
            .add_keys(2_000, format!("{queue}:<n>"))
            .add_keys(1, format!("{queue}:id"));
        let other_keys = [(Hash, "meta"), (List, "wait"), (ZSet, "completed"), (Stream, "events")];
        for (key_type, name) in other_keys {
            keyspace.with_type(key_type).add_keys(1, format!("{queue}:{name}"));
        }
        let report = keyspace.run_audit();
        assert!(
            report
                .unruled_shapes
                .iter()
                .all(|shape| shape.advice == Advice::Keep && shape.rule.is_none())
        );
        assert!(
            find_shape(&report, &format!("{queue}:[0-9]*")).reason.contains("removeOnComplete")
        );
    }
}

#[test]
fn rq_jobs_are_kept_although_some_have_a_ttl() {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .with_type(Hash)
        .add_keys(500, "rq:job:<uuid>")
        .with_type(Hash)
        .with_ttl(MINUTE)
        .add_keys(500, "rq:job:<uuid>");
    assert_eq!(find_shape(&keyspace.run_audit(), "rq:job:*").advice, Advice::Keep);
}

#[test]
fn rare_counters_are_separate_from_cached_urls() {
    for (page_family, counter_family) in [
        ("page:/blog/post-<n>", "page:views:/blog/post-<n>"),
        ("page:https://example.com/p/<n>", "page:redirect:/old/<n>"),
    ] {
        let mut keyspace = Keyspace::new(1);
        keyspace.with_ttl(30 * MINUTE).add_keys(20_000, page_family).add_keys(10, counter_family);
        let report = keyspace.run_audit();
        keyspace.assert_rule_isolation(&report);
        assert_eq!(
            report.unruled_shapes.iter().map(|shape| shape.keys).sum::<u64>(),
            10,
            "{counter_family}"
        );
    }
}
