//! The rate limit on reading keys, the progress bar, and Ctrl-C.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use safestr_core::audit::Pass;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A signal only sets this flag, so that a snapshot's server is stopped and its directory removed.
#[derive(Clone)]
pub struct InterruptFlag(Arc<AtomicBool>);

impl InterruptFlag {
    pub fn register_handlers() -> Result<Self> {
        let flag = Arc::new(AtomicBool::new(false));
        // A second Ctrl-C exits at once, without waiting for an unresponsive server.
        signal_hook::flag::register_conditional_default(SIGINT, flag.clone())?;
        // A handler would replace the "ignore" disposition that nohup sets for SIGHUP.
        let hangup_signal = (is_signal_ignored(SIGHUP) == Some(false)).then_some(SIGHUP);
        for signal in [SIGINT, SIGTERM].into_iter().chain(hangup_signal) {
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(Self(flag))
    }

    pub fn is_interrupted(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn fail_if_interrupted(&self) -> Result<()> {
        ensure!(!self.is_interrupted(), "interrupted");
        Ok(())
    }
}

/// `None` on a system without Linux's /proc.
fn is_signal_ignored(signal: i32) -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let signal_mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    Some(u128::from_str_radix(signal_mask.trim(), 16).ok()? & (1 << (signal - 1)) != 0)
}

pub struct RateLimiter {
    rate: Option<NonZeroU32>,
    /// The earliest time at which `rate` allows the next read.
    next_read_time: Instant,
    interrupt: InterruptFlag,
    progress_bar: ProgressBar,
}

impl RateLimiter {
    pub fn new(rate: Option<NonZeroU32>, interrupt: &InterruptFlag) -> Self {
        let progress_bar = ProgressBar::hidden();
        Self { rate, next_read_time: Instant::now(), interrupt: interrupt.clone(), progress_bar }
    }

    /// Under a rate limit, a page has the keys of a tenth of a second, so that the load is even.
    pub fn limit_page_size(&self, page_size: u32) -> u32 {
        self.rate.map_or(page_size, |rate| (rate.get() / 10).clamp(1, page_size))
    }

    pub fn start_pass(&mut self, pass: Pass, key_count: u64) {
        let template = match pass {
            // This pass ends when its sample is sufficient, so its total is unknown.
            Pass::Sample => "Finding shapes in {human_pos} keys",
            Pass::Count => "Counting {wide_bar} {human_pos} keys, {eta} left",
            Pass::Verify => "Checking rules {wide_bar} {human_pos} keys, {eta} left",
        };
        self.progress_bar.finish_and_clear();
        self.progress_bar = create_progress_bar(template, key_count);
    }

    /// Records `key_count` keys as read, and sleeps until `rate` allows the next read.
    pub fn throttle_keys(&mut self, key_count: usize) -> Result<()> {
        self.progress_bar.inc(key_count as u64);
        if let Some(rate) = self.rate {
            // A delay caused by a slow server is not compensated with a burst.
            let delay = Duration::from_secs(key_count as u64) / rate.get();
            self.next_read_time = (self.next_read_time + delay).max(Instant::now());
        }
        loop {
            self.interrupt.fail_if_interrupted()?;
            match self.next_read_time.saturating_duration_since(Instant::now()) {
                Duration::ZERO => return Ok(()),
                remaining_time => std::thread::sleep(remaining_time.min(POLL_INTERVAL)),
            }
        }
    }
}

/// The bar is drawn only on a terminal, and is cleared when it is dropped.
pub fn create_progress_bar(template: &'static str, total_count: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is a valid constant");
    ProgressBar::new(total_count).with_style(style).with_finish(ProgressFinish::AndClear)
}
