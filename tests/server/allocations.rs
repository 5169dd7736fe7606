//! The module allocates nothing for a command that violates no rule.

use safestr_testkit::*;

const COMMAND_COUNT: usize = 5_000;

/// Counts the allocations of the server and the module. Without its thread cache, jemalloc's count
/// is exact.
fn count_allocations(builder: ServerBuilder, command: &str) -> usize {
    let (_server, mut client) = builder
        .with_env("JE_MALLOC_CONF", "tcache:false")
        .with_env("MALLOC_CONF", "tcache:false")
        .start_and_connect();
    client.populate_keys(COMMAND_COUNT, "SET k:% 100000 EX 999");
    let get_total_count = |client: &mut Client| {
        let stats = client.run_command("MEMORY MALLOC-STATS").to_text();
        assert!(stats.contains("opt.tcache: false"), "{stats}");
        let line = stats.lines().find(|line| line.starts_with("total:")).unwrap();
        let module_count =
            client.get_info_field("safestr", "safestr_allocations").unwrap_or("0".into());
        [line.split_whitespace().nth(2).unwrap(), &module_count]
            .iter()
            .map(|count| count.parse::<usize>().unwrap())
            .sum::<usize>()
    };
    let initial_allocation_count = get_total_count(&mut client);
    get_total_count(client.populate_keys(COMMAND_COUNT, command)) - initial_allocation_count
}

#[test]
#[ignore = "needs a server with jemalloc"]
fn compliant_commands_allocate_no_more_than_without_the_module() {
    for command in [
        "GET k:%",
        "SET k:% v EX 999",
        "INCR k:%",
        "EXPIRE k:% 999",
        "DEL k:%",
        "SET k:new% v EX 999",
        "HSET k:new% f v",
        "SET free:% v",
    ] {
        let actual_count =
            count_allocations(ServerBuilder::with_rules("k:* reject ttl 1h max 1d"), command);
        let baseline_count = count_allocations(ServerBuilder::without_module(), command);
        // Without the `new` event or a key count, the module opens the key, which allocates a
        // handle.
        let opens_key =
            command.starts_with("INCR") && !get_server_version().detects_in_place_updates();
        let allowed_extra_count = if opens_key { COMMAND_COUNT } else { 0 };
        // The server's own count varies with its cron and with the batching of requests.
        assert!(
            actual_count < baseline_count + allowed_extra_count + COMMAND_COUNT / 2,
            "{command}: {actual_count} allocations, not {baseline_count}"
        );
    }
}
