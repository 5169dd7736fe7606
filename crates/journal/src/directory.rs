//! File system operations on a journal's directory.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

/// How many processes may use one base directory at a time.
const MAX_DIRECTORY_ATTEMPTS: usize = 64;

/// Creates and locks `base_directory`, or else the first numbered sibling that no other process has
/// locked. Unlike an `flock`, the lock is not inherited by a server's forks, which may outlive it.
pub fn lock_directory(base_directory: &Path) -> io::Result<(PathBuf, File)> {
    let siblings = (2..=MAX_DIRECTORY_ATTEMPTS)
        .map(|number| base_directory.with_extension(number.to_string()));
    for directory in [base_directory.into()].into_iter().chain(siblings) {
        fs::create_dir_all(&directory)?;
        let lock = File::create(directory.join("lock"))?;
        match fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::ACCESS | Errno::AGAIN) => continue,
            result => result?,
        }
        sync_directory(&directory.join(".."))?;
        return Ok((directory, lock));
    }
    Err(io::Error::other(format!(
        "all {MAX_DIRECTORY_ATTEMPTS} journal directories for {} are locked by other processes",
        base_directory.display()
    )))
}

/// A new or removed file survives a power failure only once its directory is synced.
pub fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

pub fn ignore_not_found<T: Default>(error: io::Error) -> io::Result<T> {
    if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) }
}
