//! Enforcement, as one value that knows a server only through [`crate::keyspace::Keyspace`].
//!
//! [`Engine`] routes each call to the components in this directory. Each of them owns its state, and
//! none receives the engine.

mod collision_tracker;
mod deadline_cache;
mod dispatch;
mod grace_clock;
mod grace_queue;
mod grace_scheduler;
mod key_diff;
pub mod observer;
mod renewal;
mod step;
mod sweeper;
pub mod undo;
pub mod violation_log;
mod write_detector;
pub mod write_source;
mod write_tracker;

pub use dispatch::{Call, Engine};
pub use step::Step;
