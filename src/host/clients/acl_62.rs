//! ACL checks on Redis 6.2, which has no API for them, by evaluating each user's command rules. The
//! server has already checked the key patterns, since the module's commands have the same keys.
//!
//! `ACL GETUSER` takes as long as hundreds of commands, so its replies are cached until an `ACL`
//! command has run. In a `MULTI`, the filter sees that command only when it is queued;
//! `INFO commandstats` shows when it has run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use safestr_core::syntax::builtin::Builtin;
use safestr_core::syntax::token::PackedToken;

use crate::error::{Error, Result};
use crate::host::{Argv, Ctx, Global, LazyGlobal, OwnedStr, Str, static_str};

/// A user's command rules in lower case, such as `-@all +@read +config|get`.
struct AclRules(String);

#[derive(Default)]
struct AclCache {
    rules_by_user: RefCell<BTreeMap<Vec<u8>, Rc<AclRules>>>,
    all_rules: RefCell<Option<Rc<[Rc<AclRules>]>>>,
    /// `cmdstat_acl` when the cache was last known to be valid.
    acl_stats: RefCell<Option<String>>,
    has_seen_acl: Cell<bool>,
    /// Whether an `EXEC` may have run a queued `ACL` command.
    may_be_stale: Cell<bool>,
}

static CACHE: LazyGlobal<AclCache> = Global::new_lazy();

/// The filter calls this for each command, on every server.
#[inline]
pub fn observe_command(ctx: &Ctx, name: PackedToken, builtin: Option<Builtin>) {
    // The server may truncate a name at a NUL.
    let is_ambiguous = builtin.is_none() && !name.is_ascii_without_nul();
    if is_ambiguous || builtin == Some(Builtin::Acl) {
        CACHE.get(ctx).has_seen_acl.set(true);
        CACHE.get(ctx).clear();
    }
    if is_ambiguous || builtin == Some(Builtin::Exec) {
        CACHE.get(ctx).may_be_stale.set(true);
    }
}

pub fn check_user(ctx: &mut Ctx, name: &Str, command: Builtin, args: Argv) -> Result<()> {
    CACHE.get(ctx).clear_if_stale(ctx);
    let is_allowed = CACHE.get(ctx).get_user_rules(ctx, name)?.allows_builtin(command, args);
    if is_allowed { Ok(()) } else { Err(Error::PermissionDenied(command)) }
}

/// Allows `command` only if every user who could be running the script may run it.
pub fn check_script(ctx: &mut Ctx, command_name: &str, command: Builtin, args: Argv) -> Result<()> {
    CACHE.get(ctx).clear_if_stale(ctx);
    let parent_name = command_name.split('|').next().unwrap_or(command_name);
    let may_be_caller = |rules: &AclRules| {
        let allows_eval =
            |eval: Builtin| rules.allows_command(eval.name(), eval.categories(), None);
        (allows_eval(Builtin::Eval) || allows_eval(Builtin::EvalSha))
            && rules.allows_command(parent_name, "", None)
    };
    let is_denied =
        |rules: &Rc<AclRules>| !rules.allows_builtin(command, args) && may_be_caller(rules);
    let is_allowed = !CACHE.get(ctx).get_all_rules(ctx)?.iter().any(is_denied);
    if is_allowed { Ok(()) } else { Err(Error::PermissionDeniedInScript(command)) }
}

impl AclCache {
    #[cold]
    fn clear(&self) {
        self.rules_by_user.take();
        self.all_rules.take();
    }

    fn clear_if_stale(&self, ctx: &Ctx) {
        if self.has_seen_acl.get() && self.may_be_stale.get() {
            // The rest of this transaction may still contain an `ACL` command.
            self.may_be_stale.set(ctx.get_state().is_in_exec || ctx.get_state().is_in_script);
            if self.refresh_stats(ctx) {
                self.clear();
            }
        }
    }

    /// Returns whether an `ACL` command may have run since the previous call.
    fn refresh_stats(&self, ctx: &Ctx) -> bool {
        let stats = ctx.get_info(c"commandstats").get_text(c"cmdstat_acl").map(String::from);
        self.acl_stats.replace(stats.clone()) != stats || stats.is_none()
    }

    fn get_user_rules(&self, ctx: &mut Ctx, name: &Str) -> Result<Rc<AclRules>> {
        if let Some(rules) = self.rules_by_user.borrow().get(name.as_bytes()) {
            return Ok(rules.clone());
        }
        let reply = ctx.call_local(Builtin::Acl, &[static_str!(ctx, "GETUSER"), name])?;
        self.refresh_stats(ctx);
        let text = String::from_utf8_lossy(reply.as_view().get_field(b"commands").as_bytes());
        let rules = Rc::new(AclRules(text.to_ascii_lowercase()));
        self.rules_by_user.borrow_mut().insert(name.as_bytes().to_vec(), rules.clone());
        Ok(rules)
    }

    fn get_all_rules(&self, ctx: &mut Ctx) -> Result<Rc<[Rc<AclRules>]>> {
        if let Some(all_rules) = self.all_rules.borrow().clone() {
            return Ok(all_rules);
        }
        let reply = ctx.call_local(Builtin::Acl, &[static_str!(ctx, "USERS")])?;
        self.refresh_stats(ctx);
        let names = reply.as_view().iter_items().map(|name| OwnedStr::new(name.as_bytes()));
        let all_rules = names.map(|name| self.get_user_rules(ctx, &name)).collect::<Result<_>>()?;
        Ok(self.all_rules.borrow_mut().insert(all_rules).clone())
    }
}

impl AclRules {
    fn allows_builtin(&self, command: Builtin, args: Argv) -> bool {
        let first_arg = args.first().map_or(&b""[..], |arg| arg.as_bytes());
        self.0 == "+@all"
            || self.allows_command(command.name(), command.categories(), Some(first_arg))
    }

    /// The last matching rule decides. Without `first_arg`, a rule for any subcommand matches.
    fn allows_command(&self, name: &str, categories: &str, first_arg: Option<&[u8]>) -> bool {
        let is_match = |target: &str| match (target.strip_prefix('@'), target.split_once('|')) {
            (Some("all"), _) => true,
            (Some(target), _) => categories.split(' ').any(|category| category == target),
            (_, Some((parent, subcommand))) => {
                parent.eq_ignore_ascii_case(name)
                    && first_arg.is_none_or(|arg| arg.eq_ignore_ascii_case(subcommand.as_bytes()))
            }
            _ => target.eq_ignore_ascii_case(name),
        };
        let mut rules = self.0.rsplit(' ').filter_map(|rule| rule.split_at_checked(1));
        rules.find(|(_, target)| is_match(target)).is_some_and(|(sign, _)| sign == "+")
    }
}
