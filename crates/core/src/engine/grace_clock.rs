//! The clock that measures grace. It runs only while an application could send its `EXPIRE`: not
//! during a slow command or a pause, nor on a replica whose link to its primary is down.
//!
//! A stall is visible only as a late timer. So the timer ticks while keys are queued, and the time
//! between two ticks is capped at `MAX_ADVANCE_MS`.

use crate::types::Millis;

/// Waking an idle server costs as much as a hundred repairs, so repairs are batched by this interval.
pub const TICK_INTERVAL_MS: Millis = 20;
const MAX_ADVANCE_MS: Millis = TICK_INTERVAL_MS + 5;

#[derive(Default)]
pub struct GraceClock {
    time_at_tick: Millis,
    uptime_at_tick: Millis,
    max_advance_ms: Millis,
}

impl GraceClock {
    pub fn get_time(&self, uptime: Millis) -> Millis {
        self.time_at_tick + (uptime - self.uptime_at_tick).min(self.max_advance_ms)
    }

    pub fn time_at_tick(&self) -> Millis {
        self.time_at_tick
    }

    pub fn record_tick(&mut self, uptime: Millis) {
        let time_at_tick = self.get_time(uptime);
        *self = Self { time_at_tick, uptime_at_tick: uptime, max_advance_ms: MAX_ADVANCE_MS };
    }

    pub fn stop_until_tick(&mut self) {
        self.max_advance_ms = 0;
    }
}
