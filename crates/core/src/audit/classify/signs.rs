//! Finds the signs for and against a leak. Each source of signs is independent of the others.

use super::name_signs::find_name_signs;
use super::shape_evidence::ShapeEvidence;
use crate::audit::cluster::Template;
use crate::audit::collect::WindowPosition;
use crate::audit::evidence::Sign;
use crate::audit::format::{format_count, format_duration};
use crate::audit::thresholds::*;
use crate::policy::duration::SECOND;
use crate::types::Millis;

/// Each sign with its description, which is a clause of `why`.
#[derive(Default)]
pub struct Signs(pub Vec<(Sign, String)>);

impl Signs {
    pub fn from_evidence(evidence: &ShapeEvidence, template: &Template) -> Self {
        let mut signs = Self::default();
        signs.check_windows(evidence);
        signs.check_ttls(evidence);
        signs.0.extend(find_name_signs(evidence, template, signs.contains(Sign::PastWindow)));
        signs.check_idle_times(evidence);
        signs.check_observations(evidence);
        signs.check_persistent_keys(evidence);
        signs
    }

    pub fn add_sign(&mut self, sign: Sign, description: impl Into<String>) {
        self.0.push((sign, description.into()));
    }

    pub fn contains(&self, sign: Sign) -> bool {
        self.0.iter().any(|(stored_sign, _)| *stored_sign == sign)
    }

    fn check_ttls(&mut self, ShapeEvidence { totals, .. }: &ShapeEvidence) {
        let (ttl_count, key_count) = (totals.ttl_count, totals.key_count);
        let is_ttl_common = ttl_count >= MIN_EXPIRING_COUNT
            && (100 * ttl_count >= MIN_EXPIRING_PERCENT * key_count
                || ttl_count >= SUFFICIENT_EXPIRING_COUNT);
        let sign = match is_ttl_common {
            _ if ttl_count == 0 || totals.persistent_count == 0 => return,
            true if 2 * ttl_count > key_count => Sign::MostlyTtl,
            true => Sign::SomeTtl,
            // Only the keys of the current window can have a TTL, so few are expected.
            false if self.contains(Sign::PastWindow) => return,
            false => Sign::FewTtls,
        };
        let description = format!(
            "{}{} of its {} keys {} a TTL, of up to {}",
            if is_ttl_common { "" } else { "only " },
            format_count(ttl_count),
            format_count(key_count),
            if ttl_count == 1 { "has" } else { "have" },
            format_duration(totals.max_ttl)
        );
        self.add_sign(sign, description);
    }

    fn check_windows(&mut self, evidence: &ShapeEvidence) {
        let windows = evidence.stats.persistent_sample.iter_windows();
        let (key_count, positions) = (windows.clone().count(), windows.flatten());
        let count_position =
            |expected| positions.clone().filter(|&position| position == expected).count();
        if 100 * positions.clone().count() < MIN_DATED_PERCENT * key_count {
            return;
        }
        if count_position(WindowPosition::Future) > 0 {
            self.add_sign(Sign::FutureWindow, "some names have a future date");
        } else if 2 * count_position(WindowPosition::Past) > key_count {
            self.add_sign(Sign::PastWindow, "its names have past dates");
        }
    }

    fn check_idle_times(&mut self, evidence: &ShapeEvidence) {
        let convert_seconds = |seconds: u64| (seconds as Millis).saturating_mul(SECOND);
        let idle_times = evidence.stats.persistent_sample.iter_idle_seconds().map(convert_seconds);
        let sample_count = idle_times.clone().count();
        let compute_percent_below = |limit: Millis| {
            100 * idle_times.clone().filter(|&idle_ms| idle_ms < limit).count()
                / sample_count.max(1)
        };

        // After a restart or an import, all keys have the same idle time, which shows no use. An
        // import also leaves nearly equal TTLs, and then the uptime does not bound the age of the
        // keys.
        let is_import = (evidence.stats.min_ttl.zip(evidence.totals.max_ttl)).is_some_and(
            |(min_ttl, max_ttl)| max_ttl - min_ttl < MIN_OBSERVED_TIME_MS.min(min_ttl),
        );
        let uptime =
            evidence.options.server.uptime_seconds.filter(|_| !is_import).map(convert_seconds);
        let observed_time = convert_seconds(evidence.max_idle_seconds)
            .max(uptime.filter(|&uptime| uptime >= MIN_OBSERVED_UPTIME_MS).unwrap_or(0));
        let recent_use = IN_USE_LIMITS.into_iter().find_map(|(limit, min_percent)| {
            let limit = limit.min(observed_time / 2);
            let percent = compute_percent_below(limit);
            (percent >= min_percent).then_some((limit, percent))
        });
        if let Some((limit, percent)) = recent_use.filter(|_| observed_time >= MIN_OBSERVED_TIME_MS)
        {
            let limit = format_duration(Some(limit));
            self.add_sign(
                Sign::InUse,
                format!("{percent}% of those without a TTL were used within {limit}"),
            );
        }

        let limit = evidence.totals.max_ttl.unwrap_or(0).max(MIN_LONG_IDLE_MS);
        let percent =
            100 * idle_times.filter(|&idle_ms| idle_ms >= limit).count() / sample_count.max(1);
        let ignores_reads = evidence.options.is_replica || evidence.options.server.has_lrm_policy;
        if sample_count > 0 && percent >= MIN_LONG_IDLE_PERCENT && !ignores_reads {
            let limit = format_duration(Some(limit));
            self.add_sign(
                Sign::LongIdle,
                format!("{percent}% of those without a TTL are idle for over {limit}"),
            );
        }
    }

    fn check_observations(
        &mut self,
        ShapeEvidence { observed_counts, options, .. }: &ShapeEvidence,
    ) {
        if observed_counts.recreated_count >= MIN_RECREATED_COUNT {
            self.add_sign(
                Sign::Recreated,
                "an audit rule saw such keys created again after they expired",
            );
        }
        if observed_counts.persisted_count > 0 {
            self.add_sign(Sign::Persisted, "an audit rule saw the application PERSIST such keys");
        }
        if options.has_unread_observations {
            self.add_sign(
                Sign::UnreadObservations,
                "what the audit rules have seen could not be read",
            );
        }
    }

    fn check_persistent_keys(&mut self, ShapeEvidence { stats, totals, .. }: &ShapeEvidence) {
        if stats.has_unread_field_ttls {
            self.add_sign(
                Sign::UnreadFieldTtls,
                "its fields may have TTLs, which could not be read",
            );
        }
        let count = totals.persistent_count;
        let is_rare = 100 * count < MIN_PERSISTENT_PERCENT * totals.key_count;
        if count > 0 && (count < MIN_PERSISTENT_COUNT || is_rare) && !self.contains(Sign::Recreated)
        {
            let verb = if count == 1 { "key has" } else { "keys have" };
            self.add_sign(
                Sign::FewPersistent,
                format!("only {} {verb} no TTL", format_count(count)),
            );
        }
    }
}
