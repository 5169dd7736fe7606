//! The interface between the engine and a server.

pub mod command_table;
pub mod event;
pub mod scan;
mod server;

pub use server::*;
