//! Records which primaries may have changed this node's keys. `safestr undo` needs their journals,
//! and could not otherwise detect one that was removed.

use std::cell::{Cell, RefCell};

use safestr_core::types::Millis;
use safestr_journal::PrimaryId;

use super::engine::get_policy;
use super::policy_sync;
use crate::host::{Ctx, Global, SERVER, get_uptime};
use crate::journal::get_journal;

/// Listing a large cluster's nodes is too slow for every cron tick.
const CLUSTER_INTERVAL_MS: Millis = 1_000;

static NEXT_CLUSTER_UPTIME: Global<Cell<Millis>> = Global::new(Cell::new(0));
/// Kept until the next tick, since a primary can get its first rule and be demoted within one.
static LAST_OWN_ID: Global<RefCell<Option<String>>> = Global::new(RefCell::new(None));

pub fn record_if_due(ctx: &mut Ctx) {
    if !SERVER.is_cluster || NEXT_CLUSTER_UPTIME.get(ctx).get() <= get_uptime() {
        record_current_ids(ctx);
    }
}

pub fn record_current_ids(ctx: &mut Ctx) {
    if SERVER.is_cluster {
        if has_had_rules(ctx) {
            NEXT_CLUSTER_UPTIME.get(ctx).set(get_uptime() + CLUSTER_INTERVAL_MS);
            record_ids(ctx, ctx.list_other_primaries().into_iter().map(PrimaryId::Peer));
        }
        return;
    }
    let info =
        (ctx.is_replica() || policy_sync::has_replicas(ctx)).then(|| ctx.get_info(c"replication"));
    let get_field = |name| info.as_ref()?.get_text(name);
    let id = get_field(c"master_replid").map(String::from);
    let peer_id = id.clone().filter(|_| get_field(c"master_link_status") == Some("up"));
    let own_id = id.filter(|_| !ctx.is_replica());
    let own_ids = LAST_OWN_ID.get(ctx).replace(own_id.clone()).into_iter().chain(own_id);
    record_ids(ctx, own_ids.map(PrimaryId::Own).chain(peer_id.map(PrimaryId::Peer)));
}

/// A replica can be promoted before a cron tick has recorded its primary.
pub fn record_former_primary(ctx: &mut Ctx) {
    if SERVER.is_cluster {
        // At this point, the node still lists its former primary as a primary.
        return record_current_ids(ctx);
    }
    let id = ctx.get_info(c"replication").get_text(c"master_replid2").map(String::from);
    record_ids(ctx, id.map(PrimaryId::Peer).into_iter());
}

/// Without rules the module changes no key, and needs no journal directory.
fn record_ids(ctx: &mut Ctx, ids: impl Iterator<Item = PrimaryId>) {
    if has_had_rules(ctx) {
        ids.for_each(|id| get_journal(ctx).add_primary_id(id));
    }
}

fn has_had_rules(ctx: &mut Ctx) -> bool {
    get_policy(ctx).is_ok_and(|policy| policy.has_had_rules())
}
