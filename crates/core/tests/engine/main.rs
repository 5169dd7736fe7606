//! The engine, against a keyspace in memory.

mod deadline_cache;
mod memory;
mod model;
mod undo;

use memory::Server;
use safestr_core::engine::Step;
use safestr_core::keyspace::Keyspace;
use safestr_core::keyspace::event::{EventSupport, KeyEventType, ServerEvent};

const ALL_EVENT_SUPPORTS: [EventSupport; 3] =
    [EventSupport::Full, EventSupport::NoNewKeys, EventSupport::TypesOnly];

impl Server {
    fn with_policy(support: EventSupport, rules: &str) -> Self {
        let mut server = Self::new(support);
        server.load_policy(rules);
        server
    }

    /// The reply of `PTTL`.
    fn get_ttl(&self, key: &str) -> i64 {
        let deadline = self.keys.get_value(0, key.as_bytes()).map(|value| value.deadline);
        deadline.map_or(-2, |deadline| deadline.map_or(-1, |time| time - self.keys.unix_time))
    }

    /// Writes `count` keys, and runs the timer after each 100 if it is due.
    fn write_keys(&mut self, count: usize, prefix: &str) {
        for index in 0..count {
            self.run_command(&format!("INCR {prefix}{index}"));
            if index % 100 == 99
                && self.keys.timer_uptime.take_if(|time| *time <= self.keys.uptime).is_some()
            {
                self.run_slice();
            }
        }
    }
}

#[test]
fn a_recreated_key_gets_a_new_grace() {
    for ending_command in ["DEL k", "PEXPIRE k 50", "PEXPIRE k 9999"] {
        for support in ALL_EVENT_SUPPORTS {
            let mut server = Server::with_policy(support, "k repair ttl 1h");
            server.run_command("INCR k");
            server.run_command(ending_command);
            server.advance_time(900);
            server.run_command("SET k 1");
            server.advance_time(990);
            assert_eq!(server.get_ttl("k"), -1, "{ending_command} with {support:?}");
            server.advance_time(50);
            assert!(server.get_ttl("k") > 3_599_000, "{ending_command} with {support:?}");
        }
    }
}

#[test]
fn an_event_with_another_name_object_is_not_attributed_to_the_tracked_command() {
    for support in ALL_EVENT_SUPPORTS {
        let mut server = Server::with_policy(support, "k repair ttl 1h grace 0");
        server.run_command("SET k v");
        server.advance_time(5);
        drop(server.filter_command(1, "SET k v PX 5000"));
        server.keys.dbs[0].get_mut(&b"k"[..]).unwrap().deadline = None;
        server.raise_event(0, &server.keys.create_name(b"k"), "set");
        server.advance_time(5);
        assert!(server.get_ttl("k") > 0, "{support:?}");
    }
}

#[test]
fn common_event_names_parse_to_their_listed_types() {
    for (name, event_type) in KeyEventType::COMMON_EVENTS {
        assert_eq!(KeyEventType::parse_name(name.to_bytes()), Some(event_type));
    }
}

#[test]
fn a_removal_does_not_mask_a_creation_in_the_key_count() {
    for removed_key in ["k:new", "other"] {
        let mut server = Server::with_policy(EventSupport::TypesOnly, "k:* repair ttl 1h grace 0");
        server.run_command(&format!("SET {removed_key} 1 PX 9999"));
        let command = server.filter_command(1, "INCR k:new");
        server.remove_key(0, &server.keys.create_name(removed_key.as_bytes()), "");
        server.execute_command(0, &command);
        server.advance_time(5);
        assert!(server.get_ttl("k:new") > 3_599_000, "{removed_key}");
    }
}

#[test]
fn audited_keys_are_dropped_at_the_memory_limit_before_enforced_keys() {
    let mut server =
        Server::with_policy(EventSupport::Full, "a:* audit grace 1h; k:* repair ttl 1h grace 1h");
    server.keys.memory.limit = Some(4 << 20);
    server.write_keys(1_000, "k:");
    server.advance_time(30);
    server.write_keys(30_000, "a:");
    server.write_keys(2_000, "k:x");
    server.advance_time(1);
    // Each key takes at least 48 bytes, and the queue at most an eighth of the limit.
    let pending_count = server.engine.count_pending_keys();
    assert!((5_000..(512 << 10) / 48).contains(&pending_count));
    assert_eq!(pending_count as u64 + server.engine.get_queue_stats().dropped_count, 33_000);
    assert_eq!(
        (server.engine.get_queue_stats().early_repair_count, server.keys.writes.len()),
        (0, 0)
    );
}

#[test]
fn unevictable_keys_are_limited_by_the_free_key_capacity() {
    let mut server = Server::with_policy(EventSupport::Full, "k:* repair ttl 1h grace 1h");
    server.keys.memory.free_key_capacity = Some(400);
    server.write_keys(5_000, "k:");
    server.advance_time(1);
    let pending_count = server.engine.count_pending_keys();
    assert!((200..=400).contains(&pending_count), "{pending_count}");
    assert_eq!(pending_count as u64 + server.engine.get_queue_stats().early_repair_count, 5_000);
}

#[test]
fn a_replica_counts_only_the_keys_that_its_primary_did_not_repair() {
    let mut server = Server::with_policy(EventSupport::Full, "k:* repair ttl 1h");
    (server.keys.memory.limit, server.keys.state.is_replica) = (Some(1 << 20), true);
    server.write_keys(4_000, "k:");
    assert!(server.engine.count_pending_keys() < 3_000);
    (7..4_000).for_each(|index| _ = server.run_command(&format!("PEXPIRE k:{index} 3600000")));
    (0..700).for_each(|_| server.advance_time(10));
    assert_eq!(
        (server.engine.get_queue_stats().dropped_count, server.engine.count_pending_keys()),
        (7, 0)
    );
}

#[test]
fn renewal_extends_a_key_with_one_write_per_tenth_of_its_ttl() {
    for (rule, write) in [("", "SADD k x"), ("max 4s", "SADD k x"), ("", "PEXPIRE k 3000")] {
        for support in ALL_EVENT_SUPPORTS {
            let mut server =
                Server::with_policy(support, &format!("k repair ttl 4s {rule} type set renew"));
            server.run_command("SADD k x");
            for _ in 0..800 {
                server.advance_time(10);
                server.run_command(write);
            }
            let case = format!("{rule} {write} with {support:?}");
            assert!(server.keys.writes.len() <= 21, "{} writes: {case}", server.keys.writes.len());
            server.advance_time(3_999);
            assert!(server.get_ttl("k") >= 0, "{case}");
            server.advance_time(900);
            assert_eq!(server.get_ttl("k"), -2, "{case}");
        }
    }
}

#[test]
fn a_write_just_before_expiry_and_a_stall_still_renews() {
    let mut server =
        Server::with_policy(EventSupport::Full, "k repair ttl 1m type set renew grace 0");
    server.run_command("SADD k x");
    server.advance_time(5);
    server.simulate_stall(server.get_ttl("k") - 1);
    server.run_command("SADD k x");
    server.simulate_stall(2_000);
    server.advance_time(30);
    assert!(server.get_ttl("k") > 60_000);
}

#[test]
fn keys_written_in_the_middle_of_a_slice_keep_their_grace() {
    let mut server = Server::with_policy(EventSupport::Full, "k:* repair ttl 1h");
    server.run_slice();
    server.engine.begin_slice(&mut server.keys);
    (0..50).for_each(|index| _ = server.run_command(&format!("INCR k:{index}")));
    assert_eq!(server.engine.process_excess_entry(&mut server.keys), Step::Idle);
    assert_eq!(server.engine.count_pending_keys(), 50);
}

#[test]
fn a_flush_of_another_database_makes_a_sweep_skip_nothing() {
    let mut server = Server::new(EventSupport::Full);
    server.write_keys(200, "k:");
    server.load_policy("k:* repair ttl 1h sweep");
    for _ in 0..500 {
        server.run_slice();
        server.engine.handle_server_event(&mut server.keys, ServerEvent::Flushed(Some(1)));
    }
    assert!((0..200).all(|index| server.get_ttl(&format!("k:{index}")) > 0));
}

#[test]
fn a_denied_multi_does_not_accumulate_key_diffs() {
    let mut server = Server::with_policy(EventSupport::TypesOnly, "k:* audit");
    server.filter_command(7, "MULTI");
    for index in 0..1_000 {
        server.filter_command(7, &format!("PERSIST k:{index}"));
        server.advance_time(1);
    }
    assert!(server.engine.count_pending_keys() < 100, "{}", server.engine.count_pending_keys());
}
