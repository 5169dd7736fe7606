//! The unit of background work.

/// The result of one step of background work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// No work was done, and none is due before the next slice.
    Idle,
    Progressed,
    /// It may have written one key.
    MayHaveWritten,
}
