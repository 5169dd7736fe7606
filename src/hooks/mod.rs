//! Connects the engine to the server. All enforcement decisions are the engine's.

pub mod audit;
pub mod background;
pub mod command_check;
pub mod engine;
pub mod filter;
pub mod grace_sync;
mod keyspace;
mod load_arguments;
pub mod policy_store;
pub mod policy_sync;
pub mod primary_ids;
pub mod rules;
pub mod settings;
mod startup;
pub mod undo;

pub use startup::{create_engine, install_hooks};
