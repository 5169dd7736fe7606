//! `safestr audit` of an RDB file against `redis-check-rdb`.

use std::process::Command;

use safestr_testkit::*;

use crate::audit::*;
use crate::measure::*;

const ROUND_COUNT: usize = 3;
/// Lua that adds a field of 1,000 bytes to one hash.
const LARGE_HASH_SCRIPT: &str = "redis.call('HSET', 'large', id, id:rep(25))";
/// Lua that writes a key of one of 200 shapes. Every twentieth shape starts with an id.
const MANY_SHAPES_SCRIPT: &str = "
    local services = {'billing', 'catalog', 'search', 'auth', 'mail', 'orders', 'feed', 'media', 'geo', 'chat'}
    local entities = {'user', 'cart', 'token', 'page', 'item', 'order', 'thread', 'image', 'quote', 'report',
        'device', 'invoice', 'coupon', 'review', 'ticket', 'region', 'draft', 'event', 'policy', 'batch'}
    local name = services[n % 10 + 1] .. ':' .. entities[math.floor(n / 10) % 20 + 1]
    name = n % 200 < 10 and id:sub(1, 16) .. ':' .. name or name .. ':' .. n
    if n % 7 < 3 then redis.call('SET', name, 'v', 'EX', 9000) else redis.call('SET', name, 'v') end";

/// Runs `lua_body` `write_count` times, which must create `key_count` keys.
fn print_row(name: &str, lua_body: &str, write_count: usize, key_count: usize) {
    if !is_row_selected(name) {
        return;
    }
    // The large hash's values are repetitive, and its file must be as large as its data.
    let config = if key_count == 1 { "rdbcompression no" } else { "" };
    let (server, client) = ServerBuilder::without_module().with_config(config).start_and_connect();
    let mut client = client.without_read_timeout();
    populate_keyspace(&mut client, write_count, lua_body);
    client.assert_replies("SAVE");
    let path = server.get_file_path("dump.rdb");
    let (mut check_runs, mut tool_runs) = (Vec::new(), Vec::new());
    for _ in 0..ROUND_COUNT {
        let mut command = Command::new(get_server_path().with_file_name("redis-check-rdb"));
        check_runs.push(measure_process(command.arg(&path), &format!("{key_count} keys read")));
        tool_runs.push(measure_tool(&path, key_count));
    }
    let [check_usage, tool_usage] = [check_runs, tool_runs].map(|runs| summarize_runs(&runs));
    let [check_cells, tool_cells] = [&check_usage, &tool_usage].map(|usage| {
        let ProcessUsage { elapsed_seconds, cpu_seconds, memory_mib } = usage;
        format!("{elapsed_seconds:.2} | {cpu_seconds:.2} | {memory_mib:.0}")
    });
    println!(
        "| {name} | {} | {check_cells} | {tool_cells} | {:.2} | {:.2} |",
        path.metadata().unwrap().len() >> 20,
        tool_usage.elapsed_seconds / check_usage.elapsed_seconds,
        tool_usage.cpu_seconds / check_usage.cpu_seconds
    );
}

pub fn print_table() {
    print_table_header(
        "Snapshot | File, MiB | redis-check-rdb: seconds | CPU | MiB | safestr audit: seconds | CPU \
         | MiB | Time ratio | CPU ratio",
        1,
    );
    for (keyspace_name, lua_body) in KEYSPACES {
        print_row(&format!("2M keys, {keyspace_name}"), lua_body, 2_000_000, 2_000_000);
    }
    print_row("2M keys, 200 shapes", MANY_SHAPES_SCRIPT, 2_000_000, 2_000_000);
    let [(keyspace_name, lua_body), _] = KEYSPACES;
    print_row(&format!("20M keys, {keyspace_name}"), lua_body, 20_000_000, 20_000_000);
    print_row("one hash of 1 GB", LARGE_HASH_SCRIPT, 1_000_000, 1);
}
