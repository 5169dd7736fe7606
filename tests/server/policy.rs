//! The three ways to set rules, and which keys a pattern matches.

use std::collections::BTreeSet;

use safestr_testkit::*;

fn list_patterns(client: &mut Client) -> String {
    let rules = client.run_command("SAFE.POLICY LIST").get_items();
    rules.iter().map(|rule| rule.get_field("pattern").to_text()).collect::<Vec<_>>().join(" ")
}

#[test]
fn rules_are_set_listed_and_deleted() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        r#"SAFE.POLICY LIST => []
        SAFE.POLICY SET a:* audit => OK
        SET a:1 v
        safe.policy set a:* REJECT TTL 90 max 1h type hash,string sweep
        SAFE.POLICY SET "b:* exempt"
        SAFE.POLICY LIST => [["pattern", "a:*", "mode", "reject", "ttl", "1m30s", "max", "1h", "type", "string,hash", "grace", "1s", "sweep", 1, "flagged", 1, "refused", 0, …], ["pattern", "b:*", "mode", "exempt", "ttl", nil, …]]
        SET a:1 v => -TTLPOLICY…
        SAFE.POLICY DEL a:* => 1
        SAFE.POLICY DEL a:* => 0
        SET a:1 v => OK
        SAFE.POLICY HELP => [SAFE.POLICY <subcommand>…]
        SAFE.POLICY FROB => -ERR unknown subcommand 'FROB'…
        SAFE.POLICY LOAD => -ERR wrong number of arguments for 'safe.policy|load' command
        SAFE.POLICY LOAD "" => OK
        SAFE.POLICY LIST => []"#,
    );
}

#[test]
fn whitespace_case_and_comments_do_not_change_the_policy() {
    let (_server, mut client) = Server::start_with_rules("\"s:* reject ttl 30m;\" *_LOCK exempt");
    let digest = client.get_policy_digest();
    client.assert_replies("SAFE.POLICY DEL *_LOCK");
    assert_ne!(client.get_policy_digest(), digest);
    let text = "\u{feff}# TTL rules\r\n\r\n*_LOCK\tEXEMPT  # never\r\n  s:*  Reject  TTL 1800\r\n";
    assert!(client.run_args(&["SAFE.POLICY", "LOAD", text]).matches_pattern("OK"));
    assert_eq!(client.get_policy_digest(), digest);
}

#[test]
fn invalid_text_changes_nothing() {
    let (_server, mut client) = Server::start_with_rules("old:* audit");
    client.assert_replies(
        r#"SAFE.POLICY LOAD "a:* audit\nb:* repair ttl soon" => -ERR rule 2 'b:*': 'soon' is not a duration…
        SAFE.POLICY SET a:* audit b: audit => -ERR rule 2 'b:': …add * to match a prefix
        SAFE.POLICY SET "%s%n\xff" audit "\x01" => -ERR rule 1 '%s%n\xff': '\x01' contains an invisible…
        SAFE.POLICY SET #a => -ERR no rule was given…"#,
    );
    if get_server_version().redis_version >= (7, 0) {
        client.assert_replies(r#"CONFIG SET safestr.policy "a:* rejct" => -ERR …rule 1 'a:*': 'rejct' is not a mode…"#);
    }
    assert_eq!(list_patterns(&mut client), "old:*");
}

#[test]
fn policy_supports_ten_thousand_rules() {
    let (_server, mut client) = Server::start_with_rules("");
    client.populate_keys(10_000, "SAFE.POLICY SET app%:* reject ttl 1m").assert_replies(
        "SAFE.POLICY SET one-more audit => -ERR a policy has at most 10000 rules
        SAFE.POLICY SET app7:* exempt => OK
        SET app7:k v => OK
        SET app9999:k v => -TTLPOLICY keys matching 'app9999:*'…",
    );
}

#[test]
fn invalid_load_arguments_stop_the_server() {
    for (arguments, expected_error) in [
        ("a:* reject", "rule 1 'a:*': 'reject' needs a ttl"),
        (r#""a:* audit\nb:* audit""#, "separate rules with ;"),
        (r#""it's* audit""#, "contains a newline, a quote"),
        (r#""a:* audit # why" "b:* audit""#, "would hide the arguments after it"),
    ] {
        let log =
            ServerBuilder::with_rules(arguments).try_start().err().expect("the server started");
        assert!(log.contains(expected_error), "{log}");
    }
}

#[test]
fn config_rewrite_saves_only_runtime_changes() {
    let (mut server, mut client) = Server::start_with_rules(r#""a:* audit;" b\x20c:* exempt"#);
    client.assert_replies("CONFIG REWRITE");
    let mut client =
        server.restart_with_config(|config| config.replace("a:* audit", "edited:* audit"));
    assert_eq!(list_patterns(&mut client), r"edited:* b\x20c:*");

    client
        .assert_replies("SAFE.POLICY SET new:\\x00* reject ttl 1m")
        .populate_keys(300, "SAFE.POLICY SET n%:* audit");
    let changed_patterns = list_patterns(&mut client);
    client.assert_replies("CONFIG REWRITE\nCONFIG REWRITE");
    let mut client = server.restart();
    if get_server_version().redis_version < (7, 0) {
        return assert_eq!(list_patterns(&mut client), r"edited:* b\x20c:*");
    }
    assert_eq!(list_patterns(&mut client), changed_patterns);
    client.assert_replies(r#"SET "new:\x00" v => -TTLPOLICY…"#);

    client.assert_replies("CONFIG SET safestr.policy \"\"\nCONFIG REWRITE");
    let mut client = server.restart();
    assert_eq!(list_patterns(&mut client), "");
    assert!(server.read_log().contains("overrides the rules in the load arguments"));
}

#[test]
fn policy_setting_needs_redis_7_0_and_valid_text() {
    let try_start_with_setting = |text| {
        ServerBuilder::with_rules("old:* audit")
            .with_config(&format!("safestr.policy \"{text}\""))
            .try_start()
    };
    match try_start_with_setting(r"a:* audit\nb:* exempt") {
        Ok(server) => assert_eq!(list_patterns(&mut server.connect()), "a:* b:*"),
        Err(log) => return assert!(get_server_version().redis_version < (7, 0), "{log}"),
    }
    assert!(try_start_with_setting("a:* adit").err().unwrap().contains("'adit' is not a mode"));
}

#[test]
fn patterns_match_the_same_keys_as_scan() {
    let (_server, mut client) = Server::start_with_rules("");
    let mut rng = fastrand::Rng::with_seed(5);
    let mut generate_bytes = |alphabet: &[u8], length_range| -> Vec<u8> {
        (0..rng.usize(length_range)).map(|_| *rng.choice(alphabet).unwrap()).collect()
    };
    let keys: BTreeSet<_> = (0..200).map(|_| generate_bytes(b"aaabbc-]^\\[*\xe9", 0..5)).collect();
    client.run_pipeline(
        &keys.iter().map(|key| vec![b"SET".to_vec(), key.clone(), vec![]]).collect::<Vec<_>>(),
    );
    let inspect_commands: Vec<_> =
        keys.iter().map(|key| vec![b"STR.INSPECT".to_vec(), key.clone()]).collect();

    let mut match_count = 0;
    for _ in 0..500 {
        let pattern = generate_bytes(b"aab***??[[]]^-\\c\xe9", 1..8);
        assert!(
            client
                .run_args(&[&b"SAFE.POLICY"[..], b"LOAD", &[&pattern[..], b" audit"].concat()])
                .matches_pattern("OK")
        );
        let scan_reply =
            client.run_args(&[&b"SCAN"[..], b"0", b"COUNT", b"9999", b"MATCH", &pattern]);
        let expected: BTreeSet<_> =
            scan_reply.get_items()[1].get_items().iter().map(Reply::to_bytes).collect();
        let reports = keys.iter().zip(client.run_pipeline(&inspect_commands));
        let actual = reports
            .filter(|(_, report)| !report.get_field("rule").matches_pattern("nil"))
            .map(|(key, _)| key.clone());
        assert_eq!(actual.collect::<BTreeSet<_>>(), expected, "{}", pattern.escape_ascii());
        match_count += expected.len();
    }
    assert!(match_count > 2_000);
}

#[test]
fn stored_policy_with_an_ambiguous_comment_loads_with_a_warning() {
    let text = "a* audit # off for now; b* exempt";
    let mut builders = vec![ServerBuilder::with_rules(text)];
    if get_server_version().redis_version >= (7, 0) {
        builders
            .push(ServerBuilder::with_rules("").with_config(&format!("safestr.policy \"{text}\"")));
    }
    for builder in builders {
        let (server, mut client) = builder.start_and_connect();
        assert_eq!(client.get_module_stat("rules"), 1);
        assert!(server.read_log().contains("its comment is ambiguous"), "{}", server.read_log());
        client.assert_replies(&format!(
            "SAFE.POLICY LOAD \"{text}\" => -ERR rule 1 'a*': its comment…"
        ));
    }
}
