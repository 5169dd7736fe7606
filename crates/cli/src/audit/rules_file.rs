//! `--emit-rules`. The file ends with a checksum, so that a later audit replaces it only if nobody
//! has edited it.

use std::path::Path;

use anyhow::Result;
use safestr_core::audit::Report;

use super::destination;

const CHECKSUM_LABEL: &str =
    "## safestr audit replaces this file only while it is unedited. Checksum:";
/// A longer file is not the output of an audit.
const MAX_FILE_LEN: u64 = 64 << 20;

pub fn check_destination(path: &Path) -> Result<()> {
    let is_file_unedited = |bytes: &[u8]| {
        let text = String::from_utf8_lossy(bytes);
        text.rsplit_once(&format!("\n{CHECKSUM_LABEL}"))
            .is_some_and(|(rules, _)| append_checksum(rules) == text)
    };
    destination::check_destination(
        path,
        MAX_FILE_LEN,
        is_file_unedited,
        "the unedited output of --emit-rules",
    )
}

pub fn write_rules(path: &Path, report: &Report) -> Result<()> {
    destination::write_file(path, &append_checksum(&report.to_rules_file()))
}

fn append_checksum(rules: &str) -> String {
    let checksum = crc::Crc::<u32>::new(&crc::CRC_32_ISO_HDLC).checksum(rules.as_bytes());
    format!("{rules}\n{CHECKSUM_LABEL} {checksum:08x}\n")
}
