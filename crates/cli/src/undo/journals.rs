//! Reads the tool's journal and that of every node with the module, and finds what they may lack.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};
use redis::{FromRedisValue, Value, cmd};
use safestr_core::expiry::history::JournalView;
use safestr_core::expiry::undo_record::{JournalPartition, MAX_PARTITION_COUNT};
use safestr_core::policy::duration::SECOND;
use safestr_core::types::Millis;
use safestr_journal::write_ahead::{self, FileState, StoredFile};
use safestr_journal::{extend_partition, parse_blocks};

use crate::deadlines::{Gaps, Primary, Target};
use crate::rules::module::try_get_policy;
use crate::server::cluster::ClusterView;
use crate::server::node::Node;
use crate::server::replication::Replication;
use crate::server::topology::{DiscoveryScope, Member, Topology};

/// Larger journals are read in partitions, with a scan of the keys for each.
const MAX_PARTITION_BYTES: u64 = 64 << 20;
/// How long `MIGRATE` may take to deliver a key, plus the unmeasured difference of two clocks.
const MAX_MIGRATION_DELAY_MS: Millis = 2 * SECOND;

pub struct Journals {
    tool_files: Vec<StoredFile>,
    /// The nodes that have the module.
    nodes: Vec<(Member, JournalListing)>,
}

/// The reply to `SAFE.JOURNAL`.
struct JournalListing {
    files: Vec<(Vec<u8>, u64)>,
    first_record_time: Option<Millis>,
    has_gap: bool,
    was_replica: bool,
    ids: Vec<String>,
    peers: Vec<String>,
}

/// The records of one partition, grouped by who wrote them.
pub struct PartitionRecords {
    groups: BTreeMap<RecordGroup, JournalPartition>,
    pub max_shift: Millis,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RecordGroup {
    /// The address of the node whose module wrote them, or `None` for the tool.
    module_address: Option<String>,
    /// The address of the primary where they were applied, if no key has been migrated to it since.
    exact_address: Option<String>,
}

impl Journals {
    pub fn open(
        target: &Target,
        directory: &Path,
        is_directory_explicit: bool,
        gaps: &mut Gaps,
    ) -> Result<Self> {
        let tool_files = write_ahead::list_files(directory).unwrap_or_else(|error| {
            if is_directory_explicit || error.kind() != ErrorKind::NotFound {
                gaps.insert(format!("cannot read the journal in {}: {error}", directory.display()));
            }
            Vec::new()
        });
        if is_directory_explicit
            && tool_files.is_empty()
            && directory.is_dir()
            && !write_ahead::is_journal(directory)
        {
            gaps.insert(format_missing_journal(directory));
        }
        let scope = DiscoveryScope::AllNodes.apply_node_only(target.is_node_only);
        let topology = Topology::discover(&target.login, scope)?;
        if let Some(primary) = &topology.external_primary {
            bail!("that server is a replica: give the address of its primary, {primary}");
        }
        let (mut nodes, mut known_ids) = (Vec::new(), BTreeSet::new());
        for mut member in topology.members {
            if member.shard_primary.is_some() {
                let view = member.run_operation(ClusterView::query).flatten();
                // Each listed node is read, or has a gap of its own.
                known_ids.extend(view.into_iter().flat_map(|view| view.nodes).map(|node| node.id));
                if target.is_node_only {
                    gaps.insert("--node-only leaves out the cluster's other nodes".into());
                }
            }
            match (member.run_operation(JournalListing::query).flatten(), &member.node) {
                (_, Err(error)) => _ = gaps.insert(format!("{}: {error:#}", member.address)),
                (listing, _) => nodes.extend(listing.map(|listing| (member, listing))),
            }
        }
        if nodes.is_empty() && tool_files.is_empty() && !write_ahead::is_journal(directory) {
            gaps.insert(format_missing_journal(directory));
        }
        known_ids.extend(nodes.iter().flat_map(|(_, listing)| listing.ids.clone()));
        for (Member { address, .. }, listing) in &nodes {
            if listing.has_gap {
                gaps.insert(format!(
                    "{address}: its module's journal is off, has lost records, or is empty though \
                     keys with a TTL were loaded"
                ));
            }
            gaps.extend(listing.peers.iter().filter(|id| !known_ids.contains(*id)).map(|id| {
                format!("{address}: it may have keys from the primary {id}, whose journal no reachable node has")
            }));
        }
        Ok(Self { tool_files, nodes })
    }

    pub fn choose_partition_count(&self) -> usize {
        let node_files = self.nodes.iter().flat_map(|(_, listing)| &listing.files);
        let lengths =
            self.tool_files.iter().map(|file| file.len).chain(node_files.map(|file| file.1));
        (lengths.sum::<u64>().div_ceil(MAX_PARTITION_BYTES) as usize).clamp(1, MAX_PARTITION_COUNT)
    }

    /// A lower bound on the tool's changes whose deadline is before `time`, for any server and key.
    pub fn count_expired_changes(&self, time: Millis) -> u64 {
        let count_in_file = |file: &StoredFile| -> u64 {
            // `read_records` reports a file that cannot be read.
            let bytes = file.read_bytes().map(|(bytes, _)| bytes).unwrap_or_default();
            let blocks = parse_blocks(&bytes).filter(|block| block.retention_deadline < time);
            blocks.map(|block| block.records.len() as u64).sum()
        };
        self.tool_files.iter().map(count_in_file).sum()
    }

    /// Reads partition `index` of `count`.
    pub fn read_records(
        self,
        (index, count): (usize, usize),
        primaries: &[Primary],
        gaps: &mut Gaps,
    ) -> PartitionRecords {
        let mut groups = BTreeMap::new();
        let mut add_file = |module_address, exact_primary: Option<&Primary>, bytes: &[u8]| {
            let exact_address = exact_primary.map(|primary| primary.address.clone());
            let entry = groups.entry(RecordGroup { module_address, exact_address });
            let create_partition = || JournalPartition { index, count, ..Default::default() };
            extend_partition(entry.or_insert_with(create_partition), bytes);
        };
        for file in self.tool_files {
            let has_same_history = |primary: &&Primary| {
                primary
                    .import_history
                    .as_ref()
                    .is_some_and(|history| Some(history.id) == file.server_id)
            };
            let state = file.read_bytes().map(|(bytes, state)| {
                add_file(None, primaries.iter().find(has_same_history), &bytes);
                state
            });
            let path = file.path.display();
            gaps.extend(match state {
                Ok(FileState::Intact) => None,
                Ok(FileState::InUse) => {
                    Some("a sweep is still writing the journal: stop it, and undo again".into())
                }
                Ok(FileState::Damaged) => Some(format!("{path} is damaged, or of a later release")),
                Err(error) => Some(format!("cannot read {path}: {error}")),
            });
        }
        for (mut member, listing) in self.nodes {
            let address = member.address.clone();
            member.run_operation(|node| {
                let primary = primaries.iter().find(|primary| primary.address == address);
                if primary.is_some_and(has_keys_of_unknown_source) {
                    gaps.insert(format!(
                        "{address}: it has run RESTORE, so it may have keys from another server \
                         with the module, whose journal was not read"
                    ));
                }
                let uptime = node.get_info_field("server", "uptime_in_seconds")?;
                let uptime = uptime.and_then(|seconds| seconds.parse().ok());
                let exact_primary = primary.filter(|primary| listing.is_exact_on(primary, uptime));
                for (name, _) in &listing.files {
                    let bytes: Option<Vec<u8>> = node.run_query(cmd("SAFE.JOURNAL").arg(name))?;
                    match bytes {
                        Some(bytes) => add_file(Some(address.clone()), exact_primary, &bytes),
                        None => {
                            _ = gaps.insert(format!(
                                "{address}: its module deleted a journal file meanwhile: undo again"
                            ))
                        }
                    }
                }
                Ok(())
            });
            gaps.extend(member.node.err().map(|error| format!("{address}: {error:#}")));
        }
        groups.values_mut().for_each(|partition| partition.records.sort_unstable());
        let offsets = primaries.iter().map(|primary| primary.clock.offset);
        let clock_skew_ms = offsets.clone().max().unwrap_or(0) - offsets.min().unwrap_or(0);
        PartitionRecords { groups, max_shift: MAX_MIGRATION_DELAY_MS + clock_skew_ms }
    }
}

/// Outside a cluster, nothing records where `MIGRATE` has brought keys from.
fn has_keys_of_unknown_source(primary: &Primary) -> bool {
    primary.layout.cluster_node.is_none()
        && primary.import_history.as_ref().is_some_and(|history| history.restore_count > 0)
}

fn format_missing_journal(directory: &Path) -> String {
    format!(
        "there is no journal in {}: name the sweep's directory with --journal",
        directory.display()
    )
}

/// The query that an undo needs and `node` denies to this user.
pub fn find_denied_query(
    node: &mut Node,
    needs_replica_list: bool,
) -> Result<Option<&'static str>> {
    let journal_error = node.try_query::<Value>(&cmd("SAFE.JOURNAL"))?.err();
    let errors = [journal_error, try_get_policy(node)?.err()];
    if errors.iter().flatten().any(|error| error.code() == "NOPERM") {
        return Ok(Some("SAFE.JOURNAL and SAFE.POLICY LIST"));
    }
    let is_info_missing = needs_replica_list && Replication::query(node)?.is_none();
    Ok(is_info_missing.then_some("INFO, or else --node-only"))
}

impl JournalListing {
    /// `None` if the node does not have the module.
    fn query(node: &mut Node) -> Result<Option<Self>> {
        let mut fields = match node.try_query::<HashMap<String, Value>>(&cmd("SAFE.JOURNAL"))? {
            Ok(fields) => fields,
            Err(error) if !error.is_unknown_command() => {
                return Err(error.into_error("SAFE.JOURNAL"));
            }
            Err(_) if try_get_policy(node)?.is_err_and(|error| error.is_unknown_command()) => {
                return Ok(None);
            }
            Err(_) => bail!("its module has no SAFE.JOURNAL: upgrade it, or run SAFE.UNDO there"),
        };
        fn take_field<T: FromRedisValue>(
            fields: &mut HashMap<String, Value>,
            name: &str,
        ) -> Result<T> {
            let value = fields.remove(name).and_then(|value| T::from_redis_value(value).ok());
            value.with_context(|| format!("the reply to SAFE.JOURNAL has no valid field '{name}'"))
        }
        Ok(Some(Self {
            files: take_field(&mut fields, "files")?,
            first_record_time: take_field(&mut fields, "since")?,
            has_gap: take_field(&mut fields, "gap")?,
            was_replica: take_field(&mut fields, "was-replica")?,
            ids: take_field(&mut fields, "ids")?,
            peers: take_field(&mut fields, "peers")?,
        }))
    }

    /// Whether no key can have been migrated to or moved on `primary`, this journal's node, since the first record.
    fn is_exact_on(&self, primary: &Primary, uptime_seconds: Option<Millis>) -> bool {
        // The uptime is rounded down.
        let start_time =
            uptime_seconds.map(|seconds| primary.clock.get_time() - (seconds + 1) * SECOND);
        !self.was_replica
            && start_time.is_some_and(|start_time| self.first_record_time >= Some(start_time))
            && primary
                .import_history
                .as_ref()
                .is_some_and(|history| history.restore_count + history.move_count == 0)
    }
}

impl PartitionRecords {
    /// The journals as they apply to the keys of the primary at `address`, with its own first.
    pub fn create_views(&self, address: &str) -> Vec<JournalView<'_>> {
        let groups = self.groups.iter().filter(|(_, partition)| !partition.records.is_empty());
        let mut views: Vec<_> = groups
            .map(|(group, partition)| {
                let is_exact_address = group.exact_address.as_deref() == Some(address);
                JournalView {
                    partition,
                    max_shift: if is_exact_address { 0 } else { self.max_shift },
                }
            })
            .collect();
        views.sort_by_key(|view| view.max_shift);
        views
    }
}
