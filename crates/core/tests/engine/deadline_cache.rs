//! Updates under `renew` that do not read their key.

use fastrand::Rng;
use safestr_core::keyspace::event::EventSupport;

use crate::memory::Server;

/// The levels at which the engine distinguishes an `INCR` in place from a creation.
const EVENT_SUPPORTS: [EventSupport; 2] = [EventSupport::Full, EventSupport::TypesOnly];

#[test]
fn repeated_updates_read_the_key_once_in_a_tenth_of_the_ttl() {
    for support in EVENT_SUPPORTS {
        let mut server = Server::with_policy(support, "k repair ttl 100s renew");
        server.run_command("SET k 1 PX 900000");
        for _ in 0..250 {
            server.run_command("INCR k");
            server.advance_time(100);
        }
        assert_eq!(server.keys.read_count, 3, "{support:?}");
    }
}

#[test]
fn an_update_renews_the_key_after_any_change_of_its_deadline() {
    const POLICIES: [(&str, i64); 2] =
        [("k* repair ttl 30s renew", 30_000), ("k* repair ttl 90s renew", 90_000)];
    const CHANGES: [&str; 7] = [
        "SET k 1 PX _",
        "SET k2 1 PX _",
        "SET k 1",
        "PEXPIRE k _",
        "PERSIST k",
        "DEL k",
        "RENAME k2 k",
    ];
    const TRANSACTION_CLIENT: u64 = 2;
    for support in EVENT_SUPPORTS {
        let (mut rng, (rules, mut rule_ttl)) = (Rng::with_seed(3), POLICIES[0]);
        let mut server = Server::with_policy(support, rules);
        let (mut queued_command, mut cached_update_count) = (None, 0);
        for step in 0..60_000 {
            let ttl = rng.choice([150, rule_ttl, rule_ttl + 1_100, 900_000]).unwrap();
            let change = rng.choice(CHANGES).unwrap().replace('_', &ttl.to_string());
            let db = rng.i32(0..20) / 19;
            match rng.u8(..100) {
                0..8 => _ = server.run_command(&change),
                8..10 if queued_command.is_none() => {
                    server.filter_command(TRANSACTION_CLIENT, "MULTI");
                    server.keys.clients_in_transaction.insert(TRANSACTION_CLIENT);
                    queued_command = Some(server.filter_command(TRANSACTION_CLIENT, &change));
                }
                10..20 => {
                    let Some(command) = queued_command.take() else { continue };
                    server.filter_command(TRANSACTION_CLIENT, "EXEC");
                    server.keys.state.is_in_exec = true;
                    server.execute_command(0, &command);
                    server.keys.state.is_in_exec = false;
                    server.keys.clients_in_transaction.clear();
                }
                20 => server.swap_databases(),
                21 => {
                    let rules;
                    (rules, rule_ttl) = rng.choice(POLICIES).unwrap();
                    server.load_policy(rules);
                }
                // A pause defers the change, and another client's update runs first.
                22..26 => {
                    server.keys.is_paused = true;
                    let command = server.filter_command(1, &change);
                    server.keys.is_paused = false;
                    let update = server.filter_command(3, "INCR k");
                    server.execute_command(0, &update);
                    server.execute_command(0, &command);
                }
                26..40 => server.advance_time(rng.i64(1..40)),
                40..50 => server.simulate_stall(rng.i64(1..900)),
                _ => {
                    let read_count = server.keys.read_count;
                    let command = server.filter_command(3 + db as u64, "INCR k");
                    server.execute_command(db, &command);
                    cached_update_count += usize::from(server.keys.read_count == read_count);
                    let deadline = server.keys.get_value(db, b"k").unwrap().deadline;
                    let is_valid = match deadline {
                        Some(deadline) => deadline - server.keys.unix_time >= rule_ttl,
                        None => server.engine.count_pending_keys() > 0,
                    };
                    assert!(is_valid, "{deadline:?} in step {step} with {support:?}");
                }
            }
        }
        assert!(cached_update_count > 3_000, "{cached_update_count} with {support:?}");
    }
}
