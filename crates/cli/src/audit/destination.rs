//! The files that an audit writes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

/// Fails before a long audit if `path` cannot be written, or if it is an existing file whose first
/// `max_len` bytes `may_replace_contents` rejects, such as the snapshot. `expected` names the accepted files.
pub fn check_destination(
    path: &Path,
    max_len: u64,
    may_replace_contents: fn(&[u8]) -> bool,
    expected: &str,
) -> Result<()> {
    let path_text = path.display();
    let has_directory = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
    if !has_directory || path.is_dir() {
        bail!("cannot write {path_text}: name a file in a directory that exists");
    }
    if path.is_file() {
        let mut bytes = Vec::new();
        let read_result =
            File::open(path).and_then(|file| file.take(max_len).read_to_end(&mut bytes));
        read_result.with_context(|| format!("cannot read {path_text}"))?;
        ensure!(
            bytes.is_empty() || may_replace_contents(&bytes),
            "{path_text} exists and is not {expected}, so it is not overwritten"
        );
    }
    Ok(())
}

pub fn write_file(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
