//! Asks for confirmation before a command changes keys.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};

use anyhow::{Result, ensure};

use crate::audit::rate_limiter::{InterruptFlag, POLL_INTERVAL};

/// Fails unless the user answers `question` with yes.
pub fn confirm_action(question: &str, interrupt: &InterruptFlag) -> Result<()> {
    ensure!(
        io::stdin().is_terminal(),
        "nothing was changed: there is no terminal for the confirmation prompt, so add --yes"
    );
    write!(io::stderr(), "{question} [y/N] ")?;
    // Ctrl-C only sets a flag, which does not end a read.
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(io::stdin().lines().next()));
    let answer = loop {
        match receiver.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => interrupt.fail_if_interrupted()?,
            line => break line?.transpose()?.unwrap_or_default(),
        }
    };
    ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was changed");
    Ok(())
}
