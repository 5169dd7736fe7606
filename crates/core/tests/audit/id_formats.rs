//! Ids in every format and position, each with similar keys that no rule for them may cover.

use safestr_core::audit::Advice;

use crate::keyspace::*;
use crate::names::ID_FORMATS;

/// Substitutes each id format for `%`, and asserts that the first family gets a rule.
fn assert_rule_for_each_format(families: &[(usize, &str)], excluded_formats: &[&str]) {
    let mut failures = Vec::new();
    for (id_format, seed) in ID_FORMATS
        .into_iter()
        .zip(0..)
        .filter(|(id_format, _)| !excluded_formats.contains(id_format))
    {
        let expand_template = |template: &str| template.replace('%', &format!("<{id_format}>"));
        let mut keyspace = Keyspace::new(seed);
        families
            .iter()
            .for_each(|&(count, template)| _ = keyspace.add_keys(count, expand_template(template)));
        failures.extend(keyspace.find_leak_rules(expand_template(families[0].1)).err());
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn an_id_at_the_end_is_recognized() {
    assert_rule_for_each_format(
        &[(700, "app:cart:%"), (300, "app:ban:%"), (1, "app:cart_seq")],
        &[],
    );
}

#[test]
fn an_id_in_the_middle_is_recognized() {
    let families =
        [(700, "user:%:feed"), (300, "user:%:profile"), (2, "user:%:ban"), (1, "user:seq")];
    assert_rule_for_each_format(&families, &[]);
}

#[test]
fn an_id_at_the_start_is_recognized() {
    assert_rule_for_each_format(&[(700, "%:feed"), (300, "%:profile"), (1, "schema_version")], &[]);
}

#[test]
fn an_id_between_underscores_is_recognized() {
    let families = [(700, "user_%_feed"), (300, "user_%_profile"), (1, "user_count")];
    assert_rule_for_each_format(&families, &[]);
}

#[test]
fn an_id_between_dots_is_recognized() {
    // `user.ann.smith.feed` is ambiguous: `smith` may be a field of `ann`.
    let families = [(700, "user.%.feed"), (300, "user.%.profile"), (1, "user.count")];
    assert_rule_for_each_format(&families, &["url"]);
}

#[test]
fn an_id_concatenated_to_a_prefix_is_recognized() {
    let word_formats = ["name", "fullname", "slug", "letters", "cjk", "email", "url"];
    assert_rule_for_each_format(
        &[(700, "session%"), (300, "account%"), (1, "version")],
        &word_formats,
    );
}

#[test]
fn an_id_concatenated_to_a_suffix_is_recognized() {
    for id_format in ["n", "md5", "uuid", "base62", "ulid"] {
        let (mut keyspace, leak_family) = (Keyspace::new(1), format!("u<{id_format}>views"));
        keyspace
            .add_keys(700, &leak_family)
            .add_keys(300, format!("u<{id_format}>total"))
            .expect_leak_rules(leak_family);
    }
}

/// No rule covers the counter. If the ids are words, their shape therefore gets no rule.
#[test]
fn a_counter_at_the_position_of_an_id_is_not_covered() {
    let word_formats = ["name", "fullname", "slug", "letters"];
    assert_rule_for_each_format(
        &[(700, "cart:%"), (1, "cart:next_id"), (1, "cart:counter")],
        &word_formats,
    );
    for id_format in word_formats {
        let mut keyspace = Keyspace::new(1);
        keyspace
            .add_keys(700, format!("cart:<{id_format}>"))
            .add_keys(1, "cart:next_id")
            .add_keys(1, "cart:counter");
        keyspace.assert_rule_isolation(&keyspace.run_audit());
    }
}

#[test]
fn binary_and_composite_ids_are_recognized() {
    for (leak_family, other_family) in [
        (&b"u:<raw16>"[..], &b"u:count"[..]),
        (b"\x01\x02seen<raw8>", b"\x01\x02paid<raw8>"),
        (b"page:<path>", b"pages:<n>"),
        (b":1:django.contrib.sessions.cache<base36>", b":1:user_<n>"),
        (b"{<n>}:cart", b"{<n>}:orders"),
        (b"<first>:sess:<md5>", b"<first>:plan"),
        (b"follow:<letters>:<letters>", b"follows:<letters>"),
        (b"rl:<ip>:<date>", b"rl:<ip>:blocked"),
        (b"cache:<md5>", b"cache:<sha1>"),
        (b"user:<n>", b"user:<n>:profile"),
        (b"img/<n>/<1-9>00x<1-9>00.png", b"img/<n>/original.png"),
        (b"jwt:eyJhbGciOiJIUzI1NiJ9.<base64url>.<nanoid>", b"jwt:revoked:<uuid>"),
        (b"day:<1-28>-<month>-<2015-2026>", b"days:<n>"),
        (b"dns:<letters>.<tld>", b"dns:<n>"),
        (b"inbox:<first><1-999>:<n>", b"outbox:<first><1-999>:<n>"),
        (b"q:<word> <word> <letters>", b"q:<n>"),
        (b"pw:dXNlcj<base62>AZXhhbXBsZS5jb20=", b"pw:<n>"),
        (b"push:-N<nanoid>", b"push:<n>"),
        (b"pay:cus_<base62>:tmp", b"pay:cus_<base62>:card"),
        (b"users::<n>", b"orders::<n>"),
        (b"v2:oauth2:2fa:<n>", b"v2:oauth2:key:<n>"),
    ] {
        Keyspace::new(1)
            .add_keys(900, leak_family)
            .add_keys(200, other_family)
            .expect_leak_rules(leak_family);
    }
}

#[test]
fn many_families_under_one_prefix_are_separate_shapes() {
    for template in ["app:%:<n>", "%:<n>", "user:<n>:%", "app_%_<uuid>", "%<n>"] {
        let mut keyspace = Keyspace::new(1);
        for word in crate::names::WORDS.split(' ').take(20) {
            keyspace.add_keys(150, template.replace('%', word));
        }
        keyspace.expect_leak_rules(template.replace('%', "apple"));
        assert_eq!(keyspace.run_audit().unruled_shapes.len(), 20, "{template}");
    }
}

#[test]
fn a_word_with_different_ttls_is_a_separate_shape() {
    let mut keyspace = Keyspace::new(1);
    for word in crate::names::WORDS.split(' ').take(10) {
        keyspace
            .with_ttl(MINUTE)
            .add_keys(100, format!("{word}:user:<n>"))
            .add_keys(50, format!("{word}:user:<n>"));
    }
    keyspace.add_keys(100, "ban:user:<n>").expect_leak_rules("apple:user:<n>");
}

#[test]
fn a_few_words_are_an_id_if_all_have_mixed_ttls() {
    let mut keyspace = Keyspace::new(1);
    for tenant in ["acme", "globex", "initech", "umbrella", "hooli"] {
        let family = format!("{tenant}:sess:<md5>");
        keyspace
            .add_keys(300, &family)
            .with_ttl(MINUTE)
            .add_keys(100, family)
            .add_keys(1, format!("{tenant}:plan"));
    }
    assert_eq!(
        keyspace.run_audit().unruled_shapes[0].rule.as_deref(),
        Some("*:sess:* audit ttl 1m")
    );
}

#[test]
fn two_id_formats_are_one_shape_if_both_have_ttls() {
    let mut keyspace = Keyspace::new(1);
    for family in ["hits:<n>", "hits:<ip>"] {
        keyspace.add_keys(300, family).with_ttl(MINUTE).add_keys(100, family);
    }
    assert_eq!(find_shape(&keyspace.run_audit(), "hits:*").persistent_count, 600);
}

#[test]
fn settings_are_one_shape_and_no_leak_although_one_has_a_ttl() {
    let mut keyspace = Keyspace::new(1);
    keyspace
        .add_keys(20, "app:<nth>")
        .add_keys(1, "app:schema_version")
        .with_ttl(MINUTE)
        .add_keys(1, "app:lock");
    let report = keyspace.run_audit();
    assert_eq!(
        (report.unruled_shapes.len(), report.unruled_shapes[0].advice),
        (1, Advice::Unknown)
    );
}

#[test]
fn irregular_ids_are_one_shape() {
    for family in [
        "span:<unpadded_hex>",
        "rl:::ffff:<ip>",
        "page:https%3A%2F%2F<host>%2F<word>%2F<n>",
        "sess<letters>",
    ] {
        let report = Keyspace::new(1).add_keys(3_000, family).run_audit();
        let rows: Vec<_> =
            report.unruled_shapes.iter().map(|shape| (shape.keys, shape.rule.is_some())).collect();
        assert_eq!(rows, [(report.keys, true)], "{family}");
    }
}

#[test]
fn a_rule_covers_no_similar_family() {
    for (family, other_count, other_family) in [
        ("cart:<letters>", 5, "cart:<1-9999>"),
        ("cart:<letters>", 300, "cart:lock_<n>"),
        ("cart:<letters>", 1, "cart:<letters>/owner"),
        ("sess:<base64url>", 1, "sess:recently_expired_tokens_by_users"),
        ("sess:<base62>", 60, "sess:config<1000-9999>"),
        ("query:<letters> tmp", 300, "query:<letters> own"),
        ("id:<raw16>", 60, "id:total<padded>abcd"),
    ] {
        let mut keyspace = Keyspace::new(1);
        let report = keyspace.add_keys(600, family).add_keys(other_count, other_family).run_audit();
        keyspace.assert_rule_isolation(&report);
    }
}

#[test]
fn a_word_before_an_email_address_is_a_literal_even_if_all_families_have_ttls() {
    let mut keyspace = Keyspace::new(1);
    for family in ["app:otp_<email>", "app:ban_<email>"] {
        keyspace.add_keys(300, family).with_ttl(DAY).add_keys(100, family);
    }
    assert_eq!(keyspace.expect_leak_rules("app:otp_<email>"), ["app:otp_* audit ttl 1d"]);
}

#[test]
fn a_rule_is_the_simplest_pattern_that_excludes_the_other_keys() {
    for (family, other_names, expected_pattern) in [
        ("k:<uuid>", &["k:seq"][..], "k:*-*-*-*-*"),
        ("k:<email>", &["k:seq"], "k:*@*"),
        ("k:<url>", &["k:seq"], "k:*/*"),
        ("k:<1000-9999>", &["k:7:b", "k:a:7"], "k:[0-9]*[0-9]"),
        ("k:<1000-9999>", &["k:7:ban:7"], "k:????"),
        ("k:<1000-9999>", &["k:7:ban:7", "k:last"], "k:[0-9]??[0-9]"),
        ("k:<1000-9999>", &["k:7:a7"], "k:[0-9][0-9][0-9][0-9]"),
        // The minute is 00 in all current keys, but not in future ones.
        ("k:<date>T<10-23>:00:<10-59>", &[], "k:*:*:*"),
    ] {
        let mut keyspace = Keyspace::new(1);
        other_names.iter().for_each(|name| _ = keyspace.add_keys(1, name));
        let rules = keyspace.add_keys(300, family).expect_leak_rules(family);
        assert_eq!(rules, [format!("{expected_pattern} audit")], "{other_names:?}");
    }
}
