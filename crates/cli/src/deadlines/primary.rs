//! One primary, with a connection that scans and one that writes, so that the two overlap.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use redis::cmd;
use safestr_core::types::{Db, Millis};

use super::layout::{ImportHistory, Layout};
use super::pass::Pass;
use super::reader::{KeyFields, KeyReader, ScannedKey, receive_time};
use super::writer::Writer;
use crate::audit::keyspace::Keyspace;
use crate::server::node::{Batch, Node};

const CLOCK_SAMPLE_COUNT: usize = 3;

pub struct Primary {
    pub address: String,
    pub layout: Layout,
    pub import_history: Option<ImportHistory>,
    pub keyspace: Keyspace,
    pub clock: ServerClock,
    pub writer: Writer,
    scan_node: Node,
}

/// Deadlines are in the server's time, which may differ from this machine's.
#[derive(Clone, Copy)]
pub struct ServerClock {
    pub offset: Millis,
}

pub fn get_local_time() -> Millis {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as Millis
}

impl ServerClock {
    /// The result is ahead by the latency to the server, and never behind. So a TTL that a client
    /// has just set to a rule's `max` does not appear to exceed it.
    fn measure_offset(node: &mut Node) -> Result<Self> {
        let (mut batch, mut offset) = (Batch::default(), Millis::MAX);
        batch.add_command(&[b"TIME"]);
        for _ in 0..CLOCK_SAMPLE_COUNT {
            let local_time = get_local_time();
            node.send_batch(&batch)?;
            // Both times are rounded down.
            offset = offset.min(receive_time(node)? - local_time + 1);
        }
        Ok(Self { offset })
    }

    pub fn get_time(self) -> Millis {
        get_local_time() + self.offset
    }
}

impl Primary {
    pub(super) fn open(address: String, nodes: [Node; 2], db_filter: Option<Db>) -> Result<Self> {
        let [mut scan_node, write_node] = nodes;
        ensure!(
            scan_node.identity.run_id == write_node.identity.run_id,
            "two connections to this address reached different servers: give the address of the \
             primary itself"
        );
        let layout = Layout::query(&mut scan_node)?;
        Ok(Self {
            import_history: layout.query_import_history(&mut scan_node)?,
            keyspace: Keyspace::discover(&mut scan_node, db_filter)?,
            clock: ServerClock::measure_offset(&mut scan_node)?,
            writer: Writer::new(write_node, layout.cluster_node.is_some())?,
            address,
            layout,
            scan_node,
        })
    }

    /// Calls `handle_page` with the keys whose names `is_key_selected` accepts, a page at a time. The
    /// writer's connection is then in their database.
    pub fn scan_keys(
        &mut self,
        pass: &Pass,
        fields: KeyFields,
        is_key_selected: impl Fn(Db, &[u8]) -> bool,
        mut handle_page: impl FnMut(&mut Writer, Db, Vec<ScannedKey>) -> Result<()>,
    ) -> Result<()> {
        let Self { scan_node, writer, keyspace, .. } = self;
        if keyspace.is_select_unavailable {
            let gap = "SELECT is denied or has no effect, so only database 0 was read: allow SELECT, \
                       or end the URL with /0";
            writer.gaps.insert(gap.into());
        }
        let reader = KeyReader { fields, has_expire_time: writer.capabilities.has_expire_time };
        let page_size = pass.page_size.to_string();
        // One round trip returns the names of the next page, and the metadata of `names`.
        let request_page = |node: &mut Node, cursor: Option<&[u8]>, names: &[Vec<u8>]| {
            let mut batch = Batch::default();
            cursor.inspect(|cursor| {
                batch.add_command(&[b"SCAN", cursor, b"COUNT", page_size.as_bytes()])
            });
            reader.add_commands(&mut batch, names);
            node.send_batch(&batch)
        };
        for &db in keyspace.databases.keys() {
            // The databases are in ascending order, and a connection starts in database 0.
            if db != 0 {
                scan_node.run_query::<()>(cmd("SELECT").arg(db))?;
                writer.get_node()?.0.run_query::<()>(cmd("SELECT").arg(db))?;
            }
            let (mut cursor, mut names) = (Some(b"0".to_vec()), Vec::new());
            request_page(scan_node, cursor.as_deref(), &names)?;
            let mut has_pending_request = true;
            while has_pending_request {
                let mut next_names = Vec::<Vec<u8>>::new();
                if let Some(cursor) = &mut cursor {
                    let reply = scan_node.receive_reply()?;
                    (*cursor, next_names) = reply.map_err(|error| error.into_error("SCAN"))?;
                }
                cursor.take_if(|cursor| cursor == b"0");
                let keys = reader.receive_keys(scan_node, names, &mut writer.gaps)?;
                let scanned_count = next_names.len();
                next_names.retain(|name| is_key_selected(db, name));
                names = next_names;
                has_pending_request = cursor.is_some() || !names.is_empty();
                if has_pending_request {
                    request_page(scan_node, cursor.as_deref(), &names)?;
                }
                if !keys.is_empty() {
                    handle_page(writer, db, keys)?;
                }
                writer.send_keepalive()?;
                pass.throttle_keys(scanned_count)?;
            }
        }
        Ok(())
    }
}
