//! What `sweep` and `undo` share: reading the deadlines of every primary's keys, and changing each
//! only if it is still the one that was read.

mod capabilities;
mod layout;
mod pass;
mod primary;
mod reader;
mod target;
mod writer;

pub use pass::Pass;
pub use primary::{Primary, get_local_time};
pub use reader::{KeyFields, ScannedKey};
pub use target::Target;
pub use writer::{DeadlineChange, Writer};

use anyhow::Result;

use crate::server::node::ErrorReply;

/// The reasons why some keys may not have been processed. A run with any is incomplete.
pub type Gaps = std::collections::BTreeSet<String>;

/// `None` for an error that concerns only the command's keys, which is added to `gaps`.
pub fn check_key_reply<T>(
    reply: Result<T, ErrorReply>,
    command: &str,
    gaps: &mut Gaps,
) -> Result<Option<T>> {
    let gap = match reply {
        Ok(value) => return Ok(Some(value)),
        Err(error) if error.is_redirection() => layout::LAYOUT_CHANGED_MESSAGE,
        Err(error) if error.is_key_denied() => {
            "the user may not access every matching key: allow ~*"
        }
        Err(error) => return Err(error.into_error(command)),
    };
    gaps.insert(gap.into());
    Ok(None)
}
