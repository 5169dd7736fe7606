//! Pins the module's replies, command documentation and replication messages to the files in
//! `golden/`, which hold for every server. `SAFESTR_UPDATE_GOLDEN=1` rewrites them.

use std::path::PathBuf;

use redis::Value;
use safestr_testkit::*;

/// Reply fields whose values depend on the server, the allocator or the clock.
const VOLATILE_REPLY_FIELDS: &str = "memory bytes persistent-bytes expiring-bytes idle idle-histogram \
    sample since age-seconds unknown used-memory other-bytes time";
const VOLATILE_INFO_FIELDS: &str = "backported events direct_strings memory allocations";
/// The module registers these internal commands only on servers that need them.
const CONDITIONAL_COMMANDS: &str = "safe.probe safe.route.crossslot";
/// An array that is longer than this has a line for each element.
const MAX_LINE_LEN: usize = 100;

fn get_golden_path(file_name: &str) -> PathBuf {
    get_project_path("tests/server/golden").join(file_name)
}

fn contains_name(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed_name| listed_name == name)
}

fn mask_volatile_fields(value: &mut Value) {
    let Value::Array(items) = value else { return };
    let mut is_volatile_field = false;
    for item in items {
        if is_volatile_field {
            *item = Value::SimpleString("…".into());
        }
        mask_volatile_fields(item);
        is_volatile_field = matches!(item, Value::BulkString(name)
            if contains_name(VOLATILE_REPLY_FIELDS, &String::from_utf8_lossy(name)));
    }
}

fn format_reply(mut reply: Reply) -> Vec<String> {
    mask_volatile_fields(&mut reply.0);
    let line = reply.to_string();
    let Value::Array(items) = &reply.0 else { return vec![line] };
    if line.len() <= MAX_LINE_LEN {
        return vec![line];
    }
    let item_count_per_line = if matches!(items[0], Value::BulkString(_)) { 2 } else { 1 };
    let format_items = |items: &[Reply]| {
        format!("  {}", items.iter().map(Reply::to_string).collect::<Vec<_>>().join(" "))
    };
    reply.get_items().chunks(item_count_per_line).map(format_items).collect()
}

fn format_info(info: &str) -> Vec<String> {
    let format_field = |(name, value): (&str, &str)| {
        let is_volatile_field =
            contains_name(VOLATILE_INFO_FIELDS, name.trim_start_matches("safestr_"));
        format!("{name}:{}", if is_volatile_field { "…" } else { value })
    };
    info.lines().filter_map(|line| line.split_once(':')).map(format_field).collect()
}

#[test]
fn replies_match_the_golden_file() {
    let (server, mut client) = Server::start_with_rules("");
    let mut observer = server.connect();
    let client_address = client.get_local_address();
    assert_golden_transcript(&get_golden_path("replies.txt"), |command| {
        observer.wait_until_idle();
        let reply = client.run_command(command);
        let lines = match command {
            "INFO safestr" => format_info(&reply.to_text()),
            _ => format_reply(reply),
        };
        let mask_line = |line: &String| match line.split_once("Server: ") {
            Some((indent, _)) => format!("{indent}Server: …"),
            None => line.replace(&client_address, "…"),
        };
        lines.iter().map(mask_line).collect()
    });
}

#[test]
fn policy_digests_match_the_golden_file() {
    let (_server, mut client) = Server::start_with_rules("");
    assert_golden_transcript(&get_golden_path("digests.txt"), |command| {
        vec![client.assert_replies(command).get_policy_digest()]
    });
}

#[test]
fn replication_messages_match_the_golden_file() {
    let (server, mut client) = Server::start_with_rules("");
    let mut stream = ReplicationStream::attach_to_primary(&server);
    assert_golden_transcript(&get_golden_path("replication.txt"), |command| {
        client.assert_replies(command);
        let mut messages = stream.take_module_messages();
        // The primary repeats its whole policy on a timer, so a repeat can follow any command.
        messages.retain(|message| {
            command.starts_with("SAFE.POLICY LOAD") || !message.starts_with("safestr-policy load")
        });
        messages.iter().map(|message| format!("{message:?}")).collect()
    });
}

/// Without the `new` event, a replica queues the overwritten key itself and needs no message.
#[test]
fn grace_message_has_the_database_and_the_key() {
    let (server, mut client) = Server::start_with_rules("");
    let mut stream = ReplicationStream::attach_to_primary(&server);
    client.assert_replies(
        "SELECT 2\nSET k v\nSAFE.POLICY SET k repair ttl 1h grace 1h\nSET k w KEEPTTL",
    );
    let mut messages = stream.take_module_messages();
    messages.retain(|message| !message.starts_with("safestr-policy "));
    let expected = get_server_version().has_new_key_event().then_some("safestr-grace 2 k");
    assert_eq!(messages, expected.as_slice());
}

/// Each argument as `TOKEN name:type{flags}(nested arguments)`.
fn format_arguments(docs: &Reply) -> String {
    let format_argument = |argument: &Reply| {
        let token = argument.find_field("token").map(|token| token.to_text() + " ");
        let flags = argument.find_field("flags").map(|flags| flags.to_string());
        let [name, argument_type] =
            ["name", "type"].map(|field| argument.get_field(field).to_text());
        let [token, flags] = [token, flags].map(Option::unwrap_or_default);
        format!("{token}{name}:{argument_type}{flags}{}", format_arguments(argument))
    };
    docs.find_field("arguments").map_or(String::new(), |arguments| {
        format!(
            "({})",
            arguments.get_items().iter().map(format_argument).collect::<Vec<_>>().join(", ")
        )
    })
}

fn format_command_docs(name: &str, docs: &Reply) -> Vec<String> {
    let mut lines = vec![
        format!("{name} {} {}", docs.get_field("summary"), format_arguments(docs)).trim().into(),
    ];
    for pair in docs.find_field("subcommands").map_or(vec![], |list| list.get_items()).chunks(2) {
        lines.extend(format_command_docs(&pair[0].to_text(), &pair[1]));
    }
    lines
}

/// The file lists every command. The module registers only those that the server lacks, so
/// `SAFESTR_UPDATE_GOLDEN` keeps the lines of the others.
#[test]
fn command_docs_match_the_golden_file() {
    let (_server, mut client) =
        ServerBuilder::with_rules("").with_config("cluster-enabled yes").start_and_connect();
    let path = get_golden_path("command_docs.txt");
    let expected = std::fs::read_to_string(&path).unwrap();
    let get_command_name = |line: &str| line.split([' ', '|']).next().unwrap().to_string();
    let registered_names = client.list_module_commands();
    let mut lines: Vec<_> = expected.lines().map(String::from).collect();
    for name in lines.iter().map(|line| get_command_name(line)) {
        let is_conditional_command =
            !name.contains('.') || contains_name(CONDITIONAL_COMMANDS, &name);
        assert!(
            is_conditional_command || registered_names.contains(&name),
            "{name} is not registered"
        );
    }
    for name in &registered_names {
        if get_server_version().redis_version >= (7, 0) {
            lines.retain(|line| get_command_name(line) != *name);
            let docs = client.run_command(&format!("COMMAND DOCS {name}")).get_field(name);
            lines.extend(format_command_docs(name, &docs));
        } else if !lines.iter().any(|line| get_command_name(line) == *name) {
            // Redis 6.2 has no `COMMAND DOCS`.
            lines.push(name.clone());
        }
    }
    lines.sort();
    assert_matches_golden(&path, &(lines.join("\n") + "\n"));
}
