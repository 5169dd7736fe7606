//! Decides which deadline a key gets, and the undo record of that change. The module and the tool
//! share these pure functions.

pub mod history;
pub mod jitter;
pub mod planner;
pub mod undo_record;
