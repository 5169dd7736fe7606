//! Saves the rules in the `policy-file`, or else in the server's configuration.

use std::cell::{RefCell, RefMut};
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use safestr_core::policy::error::QuotedToken;
use safestr_core::policy::file::{parse_file, render_file};
use safestr_core::policy::rule::Rule;
use safestr_core::policy::{compute_digest, text};
use safestr_core::syntax::builtin::Builtin;

use super::engine::get_policy;
use super::load_arguments::LoadArguments;
use crate::config_file::ServerConfig;
use crate::error::{Error, Result};
use crate::host::base::os::get_module_path;
use crate::host::{Ctx, Global, LazyGlobal, static_str};

/// Larger than any valid policy, including long comments.
const MAX_FILE_BYTES: u64 = 32 << 20;

/// Changes whenever a file is written or replaced.
type FileVersion = Option<(u64, u64, i64, i64)>;
type FileVersions = Vec<(PathBuf, FileVersion)>;

#[derive(Default)]
struct State {
    policy_file: Option<PathBuf>,
    config_file: PathBuf,
    /// Relative paths in the load arguments are resolved against this.
    startup_directory: PathBuf,
    command_line: Vec<Vec<u8>>,
    /// The digest of the rules that a restart would load, with the files that it was read from.
    saved_digest: Option<(Option<u64>, FileVersions)>,
}

static STATE: LazyGlobal<RefCell<State>> = Global::new_lazy();

fn get_state(ctx: &Ctx) -> RefMut<'static, State> {
    STATE.get(ctx).borrow_mut()
}

/// Returns the rules of the `policy-file`, if the load arguments name one.
pub(super) fn init_store(ctx: &Ctx, arguments: &[&[u8]]) -> Result<Option<Vec<Rule>>> {
    let startup_directory = std::env::current_dir().unwrap_or_default();
    let path = LoadArguments::parse(arguments).policy_file;
    if path.is_some_and(needs_quotes) {
        return Err(Error::Usage("policy-file needs a path without whitespace or quotes"));
    }
    let policy_file = path.map(|path| startup_directory.join(OsStr::from_bytes(path)));
    let rules = policy_file.as_deref().map(read_policy_file).transpose()?;
    STATE.get(ctx).replace(State {
        policy_file,
        config_file: ctx.get_info(c"server").get_text(c"config_file").unwrap_or_default().into(),
        startup_directory,
        command_line: std::env::args_os().skip(1).map(OsString::into_vec).collect(),
        saved_digest: None,
    });
    Ok(rules)
}

/// `CONFIG REWRITE` writes a module's path and arguments back without quotes.
fn needs_quotes(text: &[u8]) -> bool {
    text.is_empty() || text.iter().any(|byte| byte.is_ascii_whitespace() || b"\"'\0".contains(byte))
}

pub fn has_policy_file(ctx: &Ctx) -> bool {
    get_state(ctx).policy_file.is_some()
}

fn get_policy_file(ctx: &Ctx) -> Result<PathBuf> {
    get_state(ctx).policy_file.clone().ok_or(Error::NoPolicyFile)
}

pub fn read_rules(ctx: &Ctx) -> Result<Vec<Rule>> {
    read_policy_file(&get_policy_file(ctx)?)
}

fn read_policy_file(path: &Path) -> Result<Vec<Rule>> {
    let read_contents = || match fs::metadata(path)? {
        file if file.is_file() && file.len() <= MAX_FILE_BYTES => fs::read(path),
        // Opening a FIFO would block the server.
        _ => Err(io::Error::other("it is not a regular file of at most 32 MiB")),
    };
    let contents =
        read_contents().map_err(|error| Error::PolicyFileIo("read", path.into(), error))?;
    parse_file(&contents).map_err(|error| Error::PolicyFileSyntax(path.into(), Box::new(error)))
}

/// Replaces the `policy-file` atomically.
pub fn save_to_file(ctx: &mut Ctx) -> Result<()> {
    let path = get_policy_file(ctx)?;
    let contents = render_file(get_policy(ctx)?.rules().map(|rule| &**rule));
    // Escaping can make a pattern exceed its length limit.
    parse_file(contents.as_bytes())
        .map_err(|error| Error::PolicyFileSyntax(path.clone(), Box::new(error)))?;
    let replace_file = || -> io::Result<()> {
        // A symbolic link stays, and its target is replaced.
        let target = resolve_links(&path);
        let directory = target.parent().unwrap_or(&target);
        let permissions = fs::metadata(&target).ok().map(|file| file.permissions());
        if permissions.as_ref().is_some_and(fs::Permissions::readonly) {
            return Err(io::Error::other("the file is read-only"));
        }
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(contents.as_bytes())?;
        permissions.map_or(Ok(()), |permissions| file.as_file().set_permissions(permissions))?;
        file.as_file().sync_all()?;
        file.persist(&target)?;
        File::open(directory)?.sync_all()
    };
    replace_file().map_err(|error| Error::PolicyFileIo("write", path, error))
}

/// `fs::canonicalize` would crash Valkey: the C library allocates its result with a different
/// allocator than the one that this module frees it with.
fn resolve_links(path: &Path) -> PathBuf {
    const MAX_LINK_COUNT: usize = 40;
    let read_link = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let paths = std::iter::successors(Some(path.into()), read_link);
    paths.take(MAX_LINK_COUNT).last().unwrap_or_default()
}

/// Runs `CONFIG REWRITE`, unless that would keep the server from starting.
pub fn save_to_config(ctx: &mut Ctx) -> Result<()> {
    if has_policy_file(ctx) {
        return Err(Error::Usage("the rules belong in the policy-file: use SAFE.POLICY SAVE"));
    }
    if let Some(cause) = find_rewrite_error(ctx)? {
        return Err(Error::CannotSaveConfig(cause));
    }
    ctx.call_local(Builtin::Config, &[static_str!(ctx, "REWRITE")])?;
    let digest = get_policy(ctx)?.digest();
    let cause = "an included file or the command line overrides safestr.policy";
    if is_policy_saved(ctx, digest) { Ok(()) } else { Err(Error::CannotSaveConfig(cause.into())) }
}

fn find_rewrite_error(ctx: &mut Ctx) -> Result<Option<String>> {
    let config = get_state(ctx).read_config();
    Ok(if !ctx.has_settings() {
        Some("Redis 6.2 has no settings for modules".into())
    } else if config.paths[0].as_os_str().is_empty() {
        Some("the server has no config file".into())
    } else if let Some(path) = config.missing_include.as_deref().map(QuotedToken::new) {
        Some(format!("the included file {path} was not found, and may load a module"))
    } else if let Some(line) = config.modules.iter().find(|line| !line.is_in_main_file) {
        Some(format!(
            "{} is loaded from the command line or an included file, so CONFIG REWRITE would add a \
             second loadmodule line and the server would not start again",
            QuotedToken::new(&line.path)
        ))
    } else {
        let argument = ctx.list_load_arguments()?.into_iter().find(|text| needs_quotes(text));
        argument.as_deref().map(QuotedToken::new).map(|text| {
            format!("CONFIG REWRITE would drop the quotes that {text} needs in its loadmodule line")
        })
    })
}

/// Whether a restart would load the rules that have this digest.
pub fn is_policy_saved(ctx: &Ctx, digest: u64) -> bool {
    let mut state = get_state(ctx);
    let is_current = |(path, version): &(PathBuf, _)| get_file_version(path) == *version;
    if !state.saved_digest.as_ref().is_some_and(|(_, files)| files.iter().all(is_current)) {
        let mut config = state.read_config();
        let rules = state.read_restart_rules(&mut config);
        let files = config.paths.into_iter().map(|path| (path.clone(), get_file_version(&path)));
        let digest = rules.map(|rules| compute_digest(rules.iter()));
        state.saved_digest = Some((digest, files.collect()));
    }
    matches!(state.saved_digest, Some((Some(saved_digest), _)) if saved_digest == digest)
}

fn get_file_version(path: &Path) -> FileVersion {
    fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

impl State {
    fn read_config(&self) -> ServerConfig {
        ServerConfig::read(&self.config_file, &self.command_line)
    }

    /// `None` if the server would not start. Adds a `policy-file` to `config.paths`.
    fn read_restart_rules(&self, config: &mut ServerConfig) -> Option<Vec<Rule>> {
        let module_paths: HashSet<_> = config.modules.iter().map(|line| &line.path).collect();
        if module_paths.len() < config.modules.len() {
            return None;
        }
        let own_path = get_module_path();
        let Some(line) = config.modules.iter().find(|line| line.path == own_path) else {
            return config.policy_setting.is_none().then(Vec::new);
        };
        let raw_arguments: Vec<_> = line.arguments.iter().map(Vec::as_slice).collect();
        let arguments = LoadArguments::parse(&raw_arguments);
        let argument_rules = text::parse_load_arguments(arguments.rules).ok()?.rules;
        let setting =
            config.policy_setting.as_deref().map(text::parse_stored_policy).transpose().ok()?;
        let setting_rules = setting.map(|setting| setting.rules);
        let Some(path) = arguments.policy_file else {
            return setting_rules.or(Some(argument_rules));
        };
        let path = self.startup_directory.join(OsStr::from_bytes(path));
        let has_other_rules =
            !argument_rules.is_empty() || !setting_rules.unwrap_or_default().is_empty();
        let rules = read_policy_file(&path).ok().filter(|_| !has_other_rules);
        config.paths.push(path);
        rules
    }
}
