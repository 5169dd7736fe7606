//! Opens a snapshot: a file or standard input, either of which may be gzipped.

use std::fs::{self, File};
use std::io::{self, Cursor, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use flate2::read::MultiGzDecoder;
use indicatif::ProgressBar;
use rustix::event::{PollFd, PollFlags, poll};
use safestr_rdb::Error;

use crate::audit::rate_limiter::{InterruptFlag, POLL_INTERVAL, create_progress_bar};

pub const STANDARD_INPUT: &str = "-";
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub struct SnapshotFile {
    /// The decompressed contents.
    pub contents: Box<dyn Read>,
    /// Known only for an uncompressed regular file.
    pub contents_len: Option<u64>,
    pub modification_seconds: i64,
}

/// Reports progress, and fails after a signal even while a pipe has no data.
struct InterruptibleFile {
    file: File,
    interrupt: InterruptFlag,
    progress_bar: ProgressBar,
}

impl SnapshotFile {
    pub fn open(path: &Path, interrupt: &InterruptFlag) -> Result<Self> {
        let file = if path == Path::new(STANDARD_INPUT) {
            File::from(io::stdin().as_fd().try_clone_to_owned()?)
        } else {
            File::open(path).context("it is neither a redis:// URL nor a file that can be read")?
        };
        if has_aof_name(path)? {
            return Err(describe_error(Error::AppendOnlyFile));
        }
        let metadata = file.metadata()?;
        ensure!(!metadata.is_dir(), "it is a directory: name the RDB files in it");
        let file_len = metadata.is_file().then_some(metadata.len());
        let progress_bar = match file_len {
            Some(len) => create_progress_bar("Reading {wide_bar} {bytes}, {eta} left", len),
            None => create_progress_bar("Reading {bytes}", 0),
        };
        let mut file = InterruptibleFile { file, interrupt: interrupt.clone(), progress_bar };
        let mut magic_bytes = Vec::new();
        file.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic_bytes)?;
        let is_gzipped = magic_bytes == GZIP_MAGIC;
        let stored_stream = Cursor::new(magic_bytes).chain(file);
        Ok(Self {
            contents: if is_gzipped {
                Box::new(MultiGzDecoder::new(stored_stream))
            } else {
                Box::new(stored_stream)
            },
            contents_len: file_len.filter(|_| !is_gzipped),
            modification_seconds: metadata.mtime(),
        })
    }
}

impl Read for InterruptibleFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let timeout = POLL_INTERVAL.try_into().expect("the interval is a short constant");
        loop {
            self.interrupt.fail_if_interrupted().map_err(io::Error::other)?;
            if poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&timeout))? > 0 {
                let byte_count = self.file.read(buffer)?;
                self.progress_bar.inc(byte_count as u64);
                return Ok(byte_count);
            }
        }
    }
}

/// Whether `path` is an AOF directory or one of the files in it. A replica may reuse the RDB of a
/// full synchronization as its base, and then only the name shows that.
fn has_aof_name(path: &Path) -> Result<bool> {
    let has_suffix = |path: &Path, suffix| {
        path.to_string_lossy().to_ascii_lowercase().trim_end_matches(".gz").ends_with(suffix)
    };
    Ok(if path.is_dir() {
        fs::read_dir(path)?.flatten().any(|entry| has_suffix(&entry.path(), ".aof.manifest"))
    } else {
        has_suffix(path, ".base.rdb") || has_suffix(path, ".incr.aof")
    })
}

/// Appends a hint on how to fix the error.
pub fn describe_error(error: Error) -> anyhow::Error {
    let hint = match error {
        Error::AppendOnlyFile => {
            "only RDB snapshots can be read in full, so audit the server, or make a snapshot with \
             BGSAVE or redis-cli --rdb"
        }
        Error::TrailingBytes { .. } => {
            "if it is an AOF, audit the server or make a snapshot with BGSAVE; if it is several \
             snapshots, give each as a file"
        }
        Error::NotRdb => "unpack an archive, or any compression but gzip, into standard input",
        Error::UnsupportedVersion { .. } => "audit a server that has loaded it",
        _ => return error.into(),
    };
    anyhow!("{error}; {hint}")
}
