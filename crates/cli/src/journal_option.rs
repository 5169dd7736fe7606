//! The `--journal` option of `sweep` and `undo`.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct JournalOption {
    /// The directory of the tool's undo journal [default: ~/.local/state/safestr]
    #[arg(long, value_name = "DIR")]
    pub journal: Option<PathBuf>,
}

impl JournalOption {
    pub fn get_directory(&self) -> Result<PathBuf> {
        let state_directory = (env::var_os("XDG_STATE_HOME").map(PathBuf::from))
            .filter(|path| path.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".local/state")));
        let directory = self.journal.clone().or(state_directory.map(|path| path.join("safestr")));
        directory.context("the user has no home directory: name a directory with --journal")
    }
}
