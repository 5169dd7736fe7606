//! Which databases of a server have keys.
//!
//! A proxy may omit parts of `INFO keyspace`, and may reply OK to a `SELECT` that it ignores.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use redis::cmd;
use safestr_core::types::Db;

use crate::server::node::{Batch, Info, Node, parse_subfields};

/// How many databases are compared with database 0 on a server that accepts any index.
const MAX_COMPARED_DATABASES: Db = 16;
/// A write between the two `SCAN`s of a comparison makes the same database look different.
const COMPARISON_ATTEMPTS: usize = 3;
const FIRST_SCAN_COMMAND: [&[u8]; 4] = [b"SCAN", b"0", b"COUNT", b"100"];

/// The cursor and the key names of a reply to `SCAN`.
type ScanPage = (u64, Vec<Vec<u8>>);

pub struct Keyspace {
    /// The databases to read, with their approximate key counts.
    pub databases: BTreeMap<Db, u64>,
    /// There may be keys in other databases than 0, but `SELECT` is denied or has no effect.
    pub is_select_unavailable: bool,
    /// Some hash may have a field with a TTL.
    pub has_field_ttls: bool,
}

impl Keyspace {
    /// Fails if `db_filter` names a database that cannot be read. Leaves the connection in
    /// database 0, if the user may select that.
    pub fn discover(node: &mut Node, db_filter: Option<Db>) -> Result<Self> {
        let info = node.get_info("keyspace")?;
        let parse_line = |(name, value): (&String, &String)| {
            Some((name.strip_prefix("db")?.parse().ok()?, parse_subfields(value)))
        };
        let listed_dbs: BTreeMap<Db, Info> = info.iter().flatten().filter_map(parse_line).collect();
        let databases = listed_dbs
            .iter()
            .map(|(&db, fields)| (db, get_count(fields, "keys").unwrap_or(0)))
            .collect();
        let has_field_ttls = may_have_field_ttls(node, &listed_dbs)?;
        let mut keyspace = Self { databases, is_select_unavailable: false, has_field_ttls };
        match db_filter {
            Some(db) => keyspace.restrict_to_database(node, db)?,
            None => keyspace.find_databases(node, info.is_some())?,
        }
        try_select_db(node, 0)?;
        Ok(keyspace)
    }

    fn restrict_to_database(&mut self, node: &mut Node, db: Db) -> Result<()> {
        if db != 0 {
            let format_error_context = || format!("cannot read database {db}");
            node.run_query::<()>(cmd("SELECT").arg(db)).with_context(format_error_context)?;
            ensure!(
                !self.is_select_ignored(node)?,
                "{}: SELECT has no effect",
                format_error_context()
            );
            try_select_db(node, db)?;
        }
        self.databases = [(db, get_key_count(node)?.unwrap_or(0))].into();
        Ok(())
    }

    fn find_databases(&mut self, node: &mut Node, has_info: bool) -> Result<()> {
        if self.databases.keys().eq(&[0]) {
            return Ok(());
        }
        let has_listed_databases = !self.databases.is_empty();
        if !try_select_db(node, 0)? || self.is_select_ignored(node)? {
            // An INFO without databases is plausible only if database 0 is empty.
            self.is_select_unavailable = has_listed_databases || !has_info || has_keys(node)?;
            self.databases = [(0, get_key_count(node)?.unwrap_or(0))].into();
        } else if !has_listed_databases {
            self.enumerate_databases(node)?;
        }
        // It may have received keys since, and an empty database costs one SCAN.
        self.databases.entry(0).or_default();
        Ok(())
    }

    fn enumerate_databases(&mut self, node: &mut Node) -> Result<()> {
        ensure!(
            !try_select_db(node, Db::MAX)?,
            "INFO keyspace lists no databases and SELECT accepts any index, so they cannot be \
             enumerated: name one with --db"
        );
        for db in 0..Db::MAX {
            match node.try_query::<()>(cmd("SELECT").arg(db))? {
                Ok(()) => {}
                Err(error) if error.is_transient() => return Err(error.into_error("SELECT")),
                Err(error) => {
                    // ERR marks the end of the range, and NOPERM a database that is denied.
                    self.is_select_unavailable = error.code() != "ERR";
                    break;
                }
            }
            match get_key_count(node)? {
                Some(0) => {}
                key_count => _ = self.databases.insert(db, key_count.unwrap_or(0)),
            }
        }
        Ok(())
    }

    /// Whether `SELECT` replies OK while every database shows the keys of database 0.
    /// `self.databases` must contain what `INFO keyspace` lists.
    fn is_select_ignored(&self, node: &mut Node) -> Result<bool> {
        for &db in self.databases.keys().filter(|&&db| db != 0) {
            if !matches_database_0(node, db)? {
                return Ok(false);
            }
        }
        let accepts_any_index = try_select_db(node, Db::MAX)?;
        let mut db_count = 1;
        while try_select_db(node, db_count)? {
            if !matches_database_0(node, db_count)? {
                return Ok(false);
            }
            db_count += 1;
            if accepts_any_index && db_count == MAX_COMPARED_DATABASES {
                return Ok(true);
            }
        }
        // All databases have the same first page, which is also true if all are empty or all
        // copies.
        if !self.databases.is_empty() {
            return Ok((0..db_count).any(|db| !self.databases.contains_key(&db)));
        }
        if db_count > 1 && has_keys(node)? {
            bail!(
                "all {db_count} databases show the same keys, so SELECT may have no effect: allow \
                 INFO keyspace, or use --db 0"
            );
        }
        Ok(false)
    }
}

/// Whether the selected database has a key.
pub fn has_keys(node: &mut Node) -> Result<bool> {
    let (cursor, names): ScanPage = node.run_query(cmd("SCAN").arg(&FIRST_SCAN_COMMAND[1..]))?;
    Ok(cursor != 0 || !names.is_empty())
}

/// Whether `db` and database 0 can both be read, and have the same first `SCAN` page.
fn matches_database_0(node: &mut Node, db: Db) -> Result<bool> {
    let mut batch = Batch::default();
    for index in [0, db] {
        batch.add_command(&[b"SELECT", index.to_string().as_bytes()]);
        batch.add_command(&FIRST_SCAN_COMMAND);
    }
    let receive_page = |node: &mut Node| -> Result<Option<ScanPage>> {
        let select_reply = node.receive_reply::<()>()?;
        Ok(select_reply.and(node.receive_reply()?).ok())
    };
    for _ in 0..COMPARISON_ATTEMPTS {
        node.send_batch(&batch)?;
        let pages = (receive_page(node)?, receive_page(node)?);
        if pages.0.is_some() && pages.0 == pages.1 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// False only if `INFO keyspace` counts no such hash in any database, or `HPTTL` does not exist.
fn may_have_field_ttls(node: &mut Node, listed_dbs: &BTreeMap<Db, Info>) -> Result<bool> {
    // Redis and Valkey each have their own name for the count.
    let get_hash_count =
        |fields| get_count(fields, "subexpiry").or(get_count(fields, "keys_with_volatile_items"));
    let hash_count: Option<u64> = listed_dbs.values().map(get_hash_count).sum();
    if let Some(hash_count) = hash_count.filter(|_| !listed_dbs.is_empty()) {
        return Ok(hash_count > 0);
    }
    // A server that has the command replies with an arity error.
    Ok(!node.try_query::<()>(&cmd("HPTTL"))?.is_err_and(|error| error.is_unknown_command()))
}

fn try_select_db(node: &mut Node, db: Db) -> Result<bool> {
    Ok(node.run_optional_query::<()>(cmd("SELECT").arg(db))?.is_some())
}

fn get_key_count(node: &mut Node) -> Result<Option<u64>> {
    node.run_optional_query(&cmd("DBSIZE"))
}

fn get_count(fields: &Info, name: &str) -> Option<u64> {
    fields.get(name)?.parse().ok()
}
