//! Reads an RDB file once, from any `Read`, and yields the metadata of each key. It skips values,
//! so it holds only a fixed buffer and the current key's name.
//!
//! The checksum is at the end of the file. Trust no key until [`Reader::read_key`] returns `None`.
//!
//! ```
//! let file = b"REDIS0003\xfe\x00\x00\x04name\x05value\xff";
//! let mut reader = safestr_rdb::Reader::new(&file[..], None)?;
//! assert_eq!(reader.read_key()?.map(|(key, _)| key.name), Some(&b"name"[..]));
//! assert!(reader.read_key()?.is_none());
//! # Ok::<(), safestr_rdb::Error>(())
//! ```
#![forbid(unsafe_code)]

mod array;
mod error;
mod input;
mod listpack;
mod lzf;
mod memory;
mod module;
mod reader;
mod server;
mod stream;
mod value;

pub use error::{Corruption, Error};
pub use reader::{Key, Metadata, Reader};
pub use server::{Family, ServerVersion};
