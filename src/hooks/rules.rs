//! Changes the policy, and replicates, logs and subscribes accordingly.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use safestr_core::policy::edit::Edit;
use safestr_core::policy::glob::Glob;
use safestr_core::policy::rule::{Mode, Rule, Settings, escape_bytes};
use safestr_core::policy::{Policy, compute_digest, text};
use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::{Db, KeyTypeSet};
use xxhash_rust::xxh3::xxh3_64;

use super::engine::{get_policy, with_engine};
use super::policy_sync::{self, SyncOperation::*, SyncReason};
use super::{filter, policy_store};
use crate::error::{Error, Result};
use crate::host::callbacks::config::ApplyFn;
use crate::host::{Ctx, Global, LazyGlobal, SERVER, log_failure, log_notice, log_warning};

/// One change writes at most this many lines to the log.
const MAX_LOG_LINES: usize = 100;

const CONFLICTING_SOURCES_ERROR: Error = Error::Usage(
    "policy-file is set, so rules may not also be given in the load arguments or in safestr.policy: \
     put them in the file, or use SAFE.POLICY",
);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum PolicySource {
    #[default]
    Local,
    Primary,
    /// The rules are the primary's, but the link is down, so an operator may change them.
    DisconnectedPrimary,
    /// No rules apply, since the primary's cannot be parsed. This is the hash of its last message.
    Unreadable(u64),
}

#[derive(Default)]
struct State {
    source: Cell<PolicySource>,
    /// Whether `safestr.policy` or `SAFE.POLICY` has overridden the load arguments.
    is_overridden: Cell<bool>,
    /// The setting's default: the load arguments and a comment, which no rendered policy has. So
    /// `CONFIG REWRITE` writes the setting if it was ever set, and only then.
    default_text: RefCell<Vec<u8>>,
    default_digest: Cell<u64>,
    /// Holds the rules until the load has succeeded, so that no hook is installed before that.
    pending_rules: RefCell<Option<Vec<Rule>>>,
}

static STATE: LazyGlobal<State> = Global::new_lazy();

/// `file_rules` are those of the `policy-file`, if there is one.
pub(super) fn init_rules(ctx: &Ctx, args: &[&[u8]], file_rules: Option<Vec<Rule>>) -> Result<()> {
    let (rules, state) = (unwrap_stored_policy(text::parse_load_arguments(args)?), STATE.get(ctx));
    let comment = &b" # from the load arguments"[..];
    state.default_text.replace(match (&file_rules, rules.is_empty()) {
        (Some(_), true) => b"# the rules are in the policy-file".into(),
        (Some(_), false) => return Err(CONFLICTING_SOURCES_ERROR),
        (None, true) => Vec::new(),
        (None, false) => [&text::render_policy(rules.iter()), comment].concat(),
    });
    state.default_digest.set(compute_digest(rules.iter()));
    state.is_overridden.set(false);
    state.pending_rules.replace(Some(file_rules.unwrap_or(rules)));
    Ok(())
}

fn unwrap_stored_policy(policy: text::StoredPolicy) -> Vec<Rule> {
    if let Some(warning) = policy.ambiguous_comment {
        log_warning(&format!("{warning}; until then it counts as a comment"));
    }
    policy.rules
}

/// Applies the rules from the load arguments or from redis.conf.
pub(super) fn activate_initial_rules(ctx: &mut Ctx) -> Result<()> {
    let edit = Edit::Load(STATE.get(ctx).pending_rules.take().unwrap_or_default());
    prepare_enforcement(ctx, edit.get_added_rules())?;
    // If the module is loaded at run time, replication may already be running.
    if policy_sync::count_connected_replicas(ctx) > 0 || ctx.is_replica() {
        policy_sync::request_sync(ctx, SyncReason::ReplicaJoined);
    }
    apply_edit(ctx, edit, "the configuration")
}

/// Returns whether the rule existed.
pub fn remove_rule(ctx: &mut Ctx, glob: &Glob, db: Option<Db>) -> Result<bool> {
    let copy_rule = |rule: &Rc<Rule>| Rule::new(&rule.pattern, rule.settings);
    let rule = get_policy(ctx)?.find_rule_by_pattern(glob, db).map(copy_rule);
    rule.map_or(Ok(false), |rule| apply_command_edit(ctx, Edit::Del(vec![rule])).map(|()| true))
}

/// The user who runs this command, for the log.
pub fn describe_caller(ctx: &mut Ctx) -> String {
    let name = ctx.get_caller_name();
    name.map_or("the server".into(), |name| format!("user '{}'", escape_bytes(name.as_bytes())))
}

/// The source of the rules, as `INFO` shows it.
pub fn get_source_name(ctx: &Ctx) -> &'static str {
    if STATE.get(ctx).source.get() == PolicySource::Local { "local" } else { "primary" }
}

pub(super) fn get_setting(ctx: &mut Ctx) -> Vec<u8> {
    let (state, is_overridden) = (STATE.get(ctx), STATE.get(ctx).is_overridden.get());
    let is_default = |policy: &Policy| policy.digest() == state.default_digest.get();
    let text = match (&*state.pending_rules.borrow(), get_policy(ctx)) {
        _ if policy_store::has_policy_file(ctx) => return state.default_text.borrow().clone(),
        (Some(rules), _) if is_overridden => text::render_policy(rules.iter()),
        // A primary's rules need not be saved while they equal the load arguments.
        (None, Ok(policy)) if is_overridden || !is_default(&policy) => policy.render_text(),
        _ => return state.default_text.borrow().clone(),
    };
    if SERVER.escapes_config_values() { text } else { text::encode_backslashes(text) }
}

pub(super) fn prepare_setting(ctx: &mut Ctx, text: &[u8]) -> Result<ApplyFn> {
    let state = STATE.get(ctx);
    let is_overridden = *state.default_text.borrow() != text;
    let is_loading = state.pending_rules.borrow().is_some();
    if policy_store::has_policy_file(ctx) {
        let is_accepted =
            !is_overridden || (is_loading && text::parse_stored_policy(text)?.rules.is_empty());
        return if is_accepted { Ok(Box::new(|_| {})) } else { Err(CONFLICTING_SOURCES_ERROR) };
    }
    if is_loading {
        let rules = unwrap_stored_policy(text::parse_stored_policy(text)?);
        return Ok(Box::new(move |_| {
            state.pending_rules.replace(Some(rules));
            state.set_overridden(is_overridden);
        }));
    }
    let rules = text::parse_policy(text)?;
    prepare_enforcement(ctx, &rules)?;
    Ok(Box::new(move |ctx| {
        // A setting's callback does not receive its client, but the filter may have.
        let client = filter::take_config_client(ctx).and_then(|id| ctx.describe_client(id));
        let user = client.map(|client| format!("user '{}' with ", escape_bytes(&client.user)));
        let author = user.unwrap_or_default() + "CONFIG SET";
        if accept_local_change(ctx, &author, is_overridden) {
            policy_sync::request_sync(ctx, SyncReason::PolicyChanged);
            log_failure(apply_edit(ctx, Edit::Load(rules), &author));
        }
    }))
}

/// Applies a message of [`policy_sync`].
pub fn apply_primary_message(ctx: &mut Ctx, message: &[u8]) -> Result<()> {
    let source = &STATE.get(ctx).source;
    policy_sync::confirm_message(ctx, message);
    let parse_rules = |text| text::parse_policy(text).map_err(Error::from);
    let edit = match (policy_sync::parse_message(message), source.get()) {
        (_, PolicySource::Unreadable(hash)) if hash == xxh3_64(message) => return Ok(()),
        // An incremental change applies only after the whole policy.
        (Some((Set | Del, _)), PolicySource::Local | PolicySource::Unreadable(_)) => return Ok(()),
        (Some((Load, text)), _) if text == get_policy(ctx)?.render_text() => {
            Ok(Edit::Set(Vec::new()))
        }
        (Some((Load, text)), _) => parse_rules(text).map(Edit::Load),
        (Some((Set, text)), _) => parse_rules(text).map(Edit::Set),
        (Some((Del, text)), _) => parse_rules(text).map(Edit::Del),
        (None, _) => Err(Error::Usage("they are in the format of a later release")),
    };
    source.set(PolicySource::Primary);
    match edit.and_then(|edit| prepare_enforcement(ctx, edit.get_added_rules()).map(|()| edit)) {
        Ok(Edit::Set(rules)) if rules.is_empty() => Ok(()),
        Ok(edit) => apply_edit(ctx, edit, "the primary"),
        Err(error) => {
            let cause = error.get_message();
            log_warning(&format!("cannot use the primary's rules, so none apply here: {cause}"));
            source.set(PolicySource::Unreadable(xxh3_64(message)));
            apply_edit(ctx, Edit::Load(Vec::new()), "the primary")
        }
    }
}

/// This node has become a primary, or a replica of another one. Its rules become local.
pub(super) fn handle_role_change(ctx: &mut Ctx) {
    STATE.get(ctx).source.set(PolicySource::Local);
    filter::update_filter(ctx);
}

pub(super) fn handle_link_down(ctx: &Ctx) {
    if STATE.get(ctx).source.get() != PolicySource::Local {
        STATE.get(ctx).source.set(PolicySource::DisconnectedPrimary);
    }
}

/// Sends the replicas the whole policy, if one of them needs it.
pub(super) fn sync_if_due(ctx: &mut Ctx) {
    if policy_sync::is_sync_due(ctx) {
        send_policy(ctx);
    }
}

pub(super) fn send_policy(ctx: &mut Ctx) {
    if let Ok(policy) = get_policy(ctx) {
        policy_sync::send_message(ctx, Load, || policy.render_text());
    }
}

/// Applies and replicates the edit of a `SAFE.POLICY` command.
pub fn apply_command_edit(ctx: &mut Ctx, edit: Edit) -> Result<()> {
    prepare_enforcement(ctx, edit.get_added_rules())?;
    let author = describe_caller(ctx);
    if !accept_local_change(ctx, &author, true) {
        return Ok(());
    }
    // An earlier change may not have been sent yet, and must reach replicas first.
    sync_if_due(ctx);
    let (operation, rules) = match &edit {
        Edit::Load(rules) => (Load, rules),
        Edit::Set(rules) => (Set, rules),
        Edit::Del(rules) => (Del, rules),
    };
    policy_sync::send_message(ctx, operation, || text::render_policy(rules.iter()));
    apply_edit(ctx, edit, &author)
}

/// Returns false on a replica that uses its primary's rules. The command still succeeds, since
/// tools send it to every node of a cluster.
fn accept_local_change(ctx: &Ctx, author: &str, is_overridden: bool) -> bool {
    let state = STATE.get(ctx);
    if let PolicySource::Primary | PolicySource::Unreadable(_) = state.source.get() {
        log_notice(&format!(
            "a change of rules by {author} is ignored: this replica follows its primary"
        ));
        return false;
    }
    state.source.set(PolicySource::Local);
    state.set_overridden(is_overridden && !policy_store::has_policy_file(ctx));
    true
}

/// Subscribes to the events that `rules` need. Fails if this server cannot enforce them.
fn prepare_enforcement(ctx: &mut Ctx, rules: &[Rule]) -> Result<()> {
    // A repair is replicated as `PEXPIREAT`.
    if rules.iter().any(|rule| rule.settings.mode.is_enforcing()) {
        SERVER.require_command(Builtin::PExpireAt)?;
    }
    let collect_types = |is_included: fn(&Settings) -> bool| {
        let settings = rules.iter().map(|rule| rule.settings).filter(is_included);
        settings.fold(KeyTypeSet::NONE, |types, settings| types.union(settings.types))
    };
    let audit_types = collect_types(|settings| settings.mode == Mode::Audit);
    ctx.subscribe_types(
        collect_types(|_| true),
        collect_types(|settings| settings.renew),
        audit_types,
    )
}

fn apply_edit(ctx: &mut Ctx, edit: Edit, author: &str) -> Result<()> {
    if !edit.get_added_rules().is_empty() {
        policy_sync::record_first_rule(ctx);
    }
    let changes = edit.describe_changes(&*get_policy(ctx)?);
    with_engine(ctx, |engine, ctx| engine.edit_policy(ctx, edit))?;
    filter::update_filter(ctx);

    let digest = get_policy(ctx)?.digest();
    let omitted_count = changes.len().saturating_sub(MAX_LOG_LINES);
    let summary = (omitted_count > 0).then(|| format!("{omitted_count} more rules changed"));
    for change in changes.into_iter().take(MAX_LOG_LINES).chain(summary) {
        log_notice(&format!("{change} by {author}; the policy digest is now x{digest:016x}"));
    }
    Ok(())
}

impl State {
    fn set_overridden(&self, is_overridden: bool) {
        let is_new = !self.is_overridden.replace(is_overridden) && is_overridden;
        if is_new && !self.default_text.borrow().is_empty() {
            log_notice("safestr.policy is set, and overrides the rules in the load arguments");
        }
    }
}
