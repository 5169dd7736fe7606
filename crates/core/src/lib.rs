//! All of safestr that needs no server: from bytes and a time to a decision.
//!
//! Each module imports only those before it, and `audit` imports only the first three:
//!
//! - [`types`]: databases, times, and the types and state of keys.
//! - [`syntax`]: the table of built-in commands, and the grammar of the string commands.
//! - [`policy`]: rules, their text, and their verdict on a key or a command.
//! - [`expiry`]: plans the change of a key's deadline, and its undo.
//! - [`keyspace`]: the interface to a server.
//! - [`engine`]: enforcement over time.
//! - [`audit`]: key shapes, advice and proposed rules.
#![forbid(unsafe_code)]

pub mod audit;
pub mod engine;
pub mod expiry;
pub mod keyspace;
pub mod policy;
pub mod syntax;
pub mod types;
