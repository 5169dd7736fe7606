//! The rate limit and progress of one pass over the primaries.

use std::num::NonZeroU32;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use indicatif::ProgressBar;

use crate::audit::rate_limiter::{InterruptFlag, RateLimiter};

/// Each page costs a sync of the journal, and its `SCAN` blocks the server for about a millisecond.
const MAX_PAGE_SIZE: u32 = 1_000;

/// The rate limit and the progress bar that the threads of a pass share.
pub struct Pass {
    pub(super) page_size: u32,
    rate_limiter: Mutex<RateLimiter>,
    progress_bar: ProgressBar,
}

impl Pass {
    pub(super) fn new(
        rate: Option<NonZeroU32>,
        thread_count: usize,
        progress_bar: ProgressBar,
        interrupt: &InterruptFlag,
    ) -> Self {
        // Under a rate limit, the pages of all threads hold the keys of a tenth of a second.
        let page_count = 10 * thread_count.max(1) as u32;
        let page_size =
            rate.map_or(MAX_PAGE_SIZE, |rate| (rate.get() / page_count).clamp(1, MAX_PAGE_SIZE));
        Self {
            page_size,
            rate_limiter: Mutex::new(RateLimiter::new(rate, interrupt)),
            progress_bar,
        }
    }

    /// Sleeps until the rate limit allows more keys, and fails after Ctrl-C.
    pub fn throttle_keys(&self, key_count: usize) -> Result<()> {
        self.progress_bar.inc(key_count as u64);
        self.rate_limiter.lock().unwrap_or_else(PoisonError::into_inner).throttle_keys(key_count)
    }
}
