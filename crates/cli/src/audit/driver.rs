//! Scans the keys of every shard, once for each pass that the core's audit requests.
//!
//! Every shard has requests pending, and their responses are read round-robin. So the shards work
//! at the same time, and a pass that stops early has sampled each of them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use safestr_core::audit::{Audit, LargeKey, Options, Pass, Report, ScannedKey};
use safestr_core::policy::glob::Glob;
use safestr_core::types::{Db, KeyType};

use super::notes::Notes;
use super::probe;
use super::rate_limiter::RateLimiter;
use super::scan::{Response, Scan, ScanEntry};
use super::shard::{Shard, run_in_parallel};

/// A `SCAN` of this many keys blocks the server for under a millisecond.
const MIN_PAGE_SIZE: u32 = 500;
/// Each `SCAN` needs the cursor from the one before, so a round trip yields only one page. A distant
/// server gets larger pages: one key for each `TIME_PER_KEY` of the round trip, up to these limits.
const MAX_PAGE_SIZE: u32 = 4_000;
const MAX_PAGE_NAME_BYTES: usize = 256 << 10;
/// It is less than a server needs for the metadata of a key.
const TIME_PER_KEY: Duration = Duration::from_nanos(1_250);

pub struct Driver<'a> {
    match_pattern: Option<Glob>,
    rate_limiter: RateLimiter,
    notes: &'a mut Notes,
    /// The mean length of the names in the latest page.
    mean_name_len: usize,
}

impl<'a> Driver<'a> {
    pub fn run_audit(
        shards: &mut [Shard],
        options: Options,
        rate_limiter: RateLimiter,
        notes: &'a mut Notes,
    ) -> Result<Report> {
        let match_pattern = options.match_pattern.clone();
        let mut driver = Self { match_pattern, rate_limiter, notes, mean_name_len: usize::MAX };
        let mut report =
            Audit::new(options).run_passes(|audit, pass| driver.run_pass(audit, shards, pass))?;
        add_lengths(shards, &mut report.largest_keys)?;
        Ok(report)
    }

    fn run_pass(&mut self, audit: &mut Audit, shards: &mut [Shard], pass: Pass) -> Result<()> {
        let databases = shards.iter().flat_map(|shard| &shard.keyspace.databases);
        let databases = databases.filter(|&(&db, _)| audit.needs_db(db));
        self.rate_limiter.start_pass(pass, databases.clone().map(|(_, key_count)| key_count).sum());
        for db in databases.map(|(&db, _)| db).collect::<BTreeSet<_>>() {
            self.scan_database(audit, shards, db, pass)?;
        }
        let verify_scan = |shard: &mut Shard| shard.run_with_address_context(Shard::verify_scan);
        self.notes.extend(run_in_parallel(shards, verify_scan)?.into_iter().flatten());
        Ok(())
    }

    fn scan_database(
        &mut self,
        audit: &mut Audit,
        shards: &mut [Shard],
        db: Db,
        pass: Pass,
    ) -> Result<()> {
        let mut scans = run_in_parallel(&mut *shards, |shard| {
            shard.run_with_address_context(|shard| Scan::start(shard, db, pass))
        })?;
        while let active_scan_count @ 1.. = scans.iter().filter(|scan| !scan.is_finished()).count()
        {
            for (shard, scan) in shards.iter_mut().zip(&mut scans) {
                let page_size = self.get_page_size(shard.round_trip_time, active_scan_count);
                shard.run_with_address_context(|shard| {
                    self.advance_scan(audit, shard, scan, page_size)
                })?;
            }
        }
        (shards.iter_mut().zip(&mut scans)).try_for_each(|(shard, scan)| {
            shard.run_with_address_context(|shard| scan.receive_keepalive(shard))
        })
    }

    /// The pages of `shard_count` shards together fill a round trip.
    fn get_page_size(&self, round_trip_time: Duration, shard_count: usize) -> u32 {
        let key_count = round_trip_time.div_duration_f64(TIME_PER_KEY) as usize / shard_count;
        let key_count = key_count.min(MAX_PAGE_NAME_BYTES / self.mean_name_len) as u32;
        self.rate_limiter.limit_page_size(key_count.clamp(MIN_PAGE_SIZE, MAX_PAGE_SIZE))
    }

    /// Handles one response, and sends the requests that it makes possible.
    fn advance_scan(
        &mut self,
        audit: &mut Audit,
        shard: &mut Shard,
        scan: &mut Scan,
        page_size: u32,
    ) -> Result<()> {
        if scan.is_finished() {
            return scan.send_keepalive(shard);
        }
        let mut names = Vec::new();
        match scan.receive_response(shard, self.notes)? {
            Some(Response::Names(page)) => {
                self.rate_limiter.throttle_keys(page.len())?;
                names = page;
            }
            Some(Response::Entries(entries)) => {
                entries.iter().try_for_each(|entry| self.visit_entry(audit, entry, scan))?;
            }
            Some(Response::Probes(probes)) => {
                self.rate_limiter.throttle_keys(0)?;
                probes.into_iter().for_each(|completed_probe| {
                    audit.complete_probe(completed_probe.probe, completed_probe.result)
                });
            }
            None => {}
        }
        if !audit.needs_db(scan.db) {
            scan.discard_cursor();
        }
        scan.request_names(shard, page_size)?;
        if !names.is_empty() {
            self.mean_name_len = names.iter().map(Vec::len).sum::<usize>() / names.len() + 1;
            scan.request_metadata(shard, names)?;
        }
        scan.request_probes(shard, page_size)
    }

    fn visit_entry(&self, audit: &mut Audit, entry: &ScanEntry, scan: &mut Scan) -> Result<()> {
        let &ScanEntry { ref name, ttl, bytes, length, .. } = entry;
        let key_types = match entry.key_type {
            Some(_) => entry.key_type.as_slice(),
            // No proposed rule may cover this key, whichever type it has.
            None if self.match_pattern.as_ref().is_some_and(|glob| !glob.matches(name)) => {
                &KeyType::ALL
            }
            None => {
                bail!("the user may not read every key: allow ~*. An audit can instead use --match")
            }
        };
        for &key_type in key_types {
            let key = ScannedKey { name, db: scan.db, key_type, ttl, length, bytes };
            if let Some(probe) = audit.visit_key(&key) {
                scan.queue_probe(probe);
            }
        }
        Ok(())
    }
}

/// The scan requests few lengths, because the report shows them only for the largest keys.
fn add_lengths(shards: &mut [Shard], keys: &mut [LargeKey]) -> Result<()> {
    let query_length = |shard: &mut Shard, key: &LargeKey| {
        if key.length.is_some()
            || !shard.has_no_touch
            || !shard.keyspace.databases.contains_key(&key.db)
        {
            return Ok(None);
        }
        shard.select_db(key.db)?;
        if !probe::has_key(shard, &key.key)? {
            return Ok(None);
        }
        probe::request_lengths(shard, [(&*key.key, key.key_type)])?;
        probe::receive_length(shard, key.key_type)
    };
    let lengths_by_shard: Vec<Vec<_>> = run_in_parallel(shards, |shard| {
        shard.run_with_address_context(|shard| {
            keys.iter().map(|key| query_length(shard, key)).collect()
        })
    })?;
    for (index, key) in keys.iter_mut().enumerate() {
        key.length = key.length.or(lengths_by_shard.iter().find_map(|lengths| lengths[index]));
    }
    Ok(())
}
