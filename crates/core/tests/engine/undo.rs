//! Undo restores only the deadlines that the engine set.

use safestr_core::engine::undo::{RunMode, Undo};
use safestr_core::expiry::undo_record::JournalPartition;
use safestr_core::keyspace::event::EventSupport;
use safestr_core::policy::glob::Glob;

use crate::ALL_EVENT_SUPPORTS;
use crate::memory::Server;

impl Server {
    /// Returns how many keys were restored, and how many are covered.
    pub fn run_undo(&mut self, pattern: &str) -> (u64, u64) {
        const PARTITION_COUNT: usize = 4;
        let mut undo = Undo::new(Glob::new(pattern.as_bytes()), vec![0, 1], RunMode::Apply);
        self.run_slice();
        for index in 0..PARTITION_COUNT {
            let mut records = self.keys.journal.clone();
            records.retain(|record| record.get_partition_index(PARTITION_COUNT) == index);
            records.sort();
            let partition = JournalPartition {
                index,
                count: PARTITION_COUNT,
                records,
                has_version_1_records: false,
            };
            undo.begin_partition(&mut self.keys, partition);
            while undo.run_step(&mut self.keys, self.engine.policy()).is_some() {}
        }
        (undo.counts().restored_count, undo.counts().covered_count)
    }
}

/// The client writes at the millisecond at which the rule's TTL gives the same deadline as the
/// sweep.
#[test]
fn undo_skips_a_client_deadline_that_equals_a_sweep_deadline() {
    for write in ["PEXPIRE _ 60000", "SET _ v PX 60000"] {
        for support in ALL_EVENT_SUPPORTS {
            let mut server = Server::new(support);
            (0..40).for_each(|index| _ = server.run_command(&format!("INCR k:{index}")));
            server.load_policy("k:* repair ttl 1m sweep");
            (0..200).for_each(|_| server.run_slice());
            server.load_policy("");
            for _ in 0..6_000 {
                for key in (0..30).map(|index| format!("k:{index}")) {
                    if server.get_ttl(&key) == 60_000 {
                        server.run_command(&write.replace('_', &key));
                    }
                }
                server.simulate_stall(1);
            }
            assert_eq!(server.run_undo("*"), (10, 0), "{write} with {support:?}");
        }
    }
}

#[test]
fn undo_skips_a_client_ttl_that_equals_a_repair_in_the_same_millisecond() {
    let mut server = Server::with_policy(EventSupport::Full, "k:* repair ttl 1m grace 0");
    server.run_command("INCR k:1");
    server.run_command("INCR k:2");
    server.advance_time(1);
    assert!(server.get_ttl("k:1") > 0);
    server.run_command("PEXPIRE k:1 60000");
    assert_eq!(server.run_undo("*"), (0, 1));
    server.load_policy("");
    assert_eq!(
        (server.run_undo("*"), server.get_ttl("k:1"), server.get_ttl("k:2")),
        ((1, 0), 60_000, -1)
    );
}

#[test]
fn undo_of_renewals_restores_the_original_deadline_unless_it_is_earlier() {
    let mut server =
        Server::with_policy(EventSupport::Full, "k:* repair ttl 4s type set grace 0 renew");
    server.run_command("SADD k:had-none x");
    server.run_command("SADD k:outlived x");
    server.run_command("PEXPIRE k:outlived 3000");
    for delay_ms in [500, 3_900, 500, 3_000] {
        server.advance_time(delay_ms);
        server.run_command("SADD k:had-none x");
        server.run_command("SADD k:outlived x");
    }
    server.run_command("SADD k:short x");
    server.run_command("PEXPIRE k:short 3000");
    server.advance_time(1_000);
    let short_ttl = server.get_ttl("k:short");
    assert!(short_ttl > 3_000);
    server.load_policy("");
    assert_eq!(
        (server.run_undo("*"), server.get_ttl("k:had-none"), server.get_ttl("k:short")),
        ((1, 0), -1, short_ttl)
    );
    assert!(server.get_ttl("k:outlived") > 3_000);
}

#[test]
fn undo_skips_a_client_deadline_from_a_long_delayed_transaction() {
    for support in ALL_EVENT_SUPPORTS {
        let mut server = Server::new(support);
        server.run_command("INCR k:1");
        server.load_policy("k:* repair ttl 1m sweep");
        (0..9).for_each(|_| server.run_slice());
        server.load_policy("");
        server.filter_command(2, "MULTI");
        let queued_command = server.filter_command(2, "PEXPIRE k:1 1000");
        (0..2_000)
            .for_each(|index| _ = server.filter_command(2, &format!("PEXPIRE other:{index} 1000")));
        server.simulate_stall(server.get_ttl("k:1") - 1_000);
        server.filter_command(2, "EXEC");
        server.execute_command(0, &queued_command);
        assert_eq!((server.run_undo("*"), server.get_ttl("k:1")), ((0, 0), 1_000), "{support:?}");
    }
}

#[test]
fn a_lost_first_record_does_not_shorten_a_renewed_ttl() {
    let mut server =
        Server::with_policy(EventSupport::Full, "k repair ttl 10s type set grace 0 renew");
    server.run_command("SADD k x");
    server.advance_time(2_000);
    server.run_command("SADD k y");
    server.advance_time(5);
    server.keys.journal.remove(0);
    server.load_policy("");
    let ttl = server.get_ttl("k");
    assert_eq!((server.run_undo("*"), server.get_ttl("k"), ttl > 10_000), ((0, 0), ttl, true));
}
