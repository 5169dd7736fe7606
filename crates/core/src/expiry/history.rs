//! Follows a key's recorded changes back to the deadline that it had before the first.

use hashbrown::HashSet;

use super::undo_record::{DeadlineSource, JournalPartition};
use crate::types::{Db, Millis};

/// One journal's records, as they apply to the keys of one server.
#[derive(Clone, Copy)]
pub struct JournalView<'a> {
    pub partition: &'a JournalPartition,
    /// How far a key's deadline may be from the recorded one. `MIGRATE` sends a relative TTL, so it
    /// shifts a deadline. Zero if no key can have arrived that way since its change.
    pub max_shift: Millis,
}

/// `None` if no change gave the key `deadline`; `Some(None)` if the key had no TTL.
pub fn find_original_deadline(
    journals: &[JournalView],
    db: Db,
    name: &[u8],
    mut deadline: Millis,
) -> Option<Option<Millis>> {
    let (mut original_deadline, mut visited_deadlines) = (None, HashSet::new());
    while let Some((recorded_deadline, previous_deadline)) =
        find_change(journals, db, name, deadline, &visited_deadlines)
    {
        original_deadline = Some(previous_deadline);
        let Some(previous_deadline) = previous_deadline else { break };
        visited_deadlines.insert(recorded_deadline);
        deadline = previous_deadline;
    }
    original_deadline
}

/// Returns the new and the previous deadline of the change that is nearest to `deadline`.
///
/// A record of a client's deadline overrides only the changes in its own journal, because to the
/// module, the tool is a client.
fn find_change(
    journals: &[JournalView],
    db: Db,
    name: &[u8],
    deadline: Millis,
    visited_deadlines: &HashSet<Millis>,
) -> Option<(Millis, Option<Millis>)> {
    let to_change = |time, source| match source {
        DeadlineSource::Change { previous_deadline } if !visited_deadlines.contains(&time) => {
            Some((time, previous_deadline))
        }
        _ => None,
    };
    let mut exact_sources = (journals.iter())
        .filter_map(|journal| journal.partition.find_source(db, name, deadline))
        .peekable();
    if exact_sources.peek().is_some() {
        return exact_sources.find_map(|source| to_change(deadline, source));
    }
    let shifted_changes = journals.iter().filter(|journal| journal.max_shift > 0).flat_map(
        |&JournalView { partition, max_shift }| {
            let range = deadline - max_shift..=deadline.saturating_add(max_shift);
            let times = partition.list_deadlines(db, name, range).into_iter();
            times.filter_map(move |time| to_change(time, partition.find_source(db, name, time)?))
        },
    );
    shifted_changes.min_by_key(|(time, _)| time.abs_diff(deadline))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::expiry::undo_record::UndoRecord;

    const DEADLINE: Millis = 1_800_000_000_000;
    const MAX_SHIFT: Millis = 2_000;

    /// `changes` are pairs of a new and a previous deadline.
    fn create_partition(is_version_1: bool, changes: &[(Millis, Millis)]) -> JournalPartition {
        let create_record = if is_version_1 { UndoRecord::new_version_1 } else { UndoRecord::new };
        let mut records: Vec<_> = changes
            .iter()
            .map(|&(new, previous_deadline)| create_record(0, b"k", new, previous_deadline))
            .collect();
        records.sort();
        JournalPartition { index: 0, count: 1, records, has_version_1_records: is_version_1 }
    }

    fn find_deadline_in_partitions(
        partitions: &[&JournalPartition],
        deadline: Millis,
    ) -> Option<Option<Millis>> {
        let to_view = |&partition| JournalView { partition, max_shift: MAX_SHIFT };
        let journals: Vec<_> = partitions.iter().map(to_view).collect();
        find_original_deadline(&journals, 0, b"k", deadline)
    }

    #[test]
    fn a_shifted_deadline_matches_up_to_max_shift_in_both_versions() {
        for (is_version_1, step) in [(false, 1), (true, 1_000)] {
            for deadline in (DEADLINE..DEADLINE + 4_100).step_by(step) {
                let partition = create_partition(is_version_1, &[(deadline, 0)]);
                for shift in [-MAX_SHIFT - 1, -MAX_SHIFT, 0, 1, MAX_SHIFT, MAX_SHIFT + 1] {
                    let expected = (shift.abs() <= MAX_SHIFT).then_some(None);
                    assert_eq!(
                        find_deadline_in_partitions(&[&partition], deadline + shift),
                        expected
                    );
                }
                let exact_view = [JournalView { partition: &partition, max_shift: 0 }];
                assert_eq!(find_original_deadline(&exact_view, 0, b"k", deadline + 1), None);
                assert_eq!(find_original_deadline(&exact_view, 1, b"k", deadline), None);
                assert_eq!(find_deadline_in_partitions(&[&partition], Millis::MAX), None);
            }
        }
    }

    #[test]
    fn a_chain_continues_across_journals_and_migrations() {
        let source = create_partition(true, &[(DEADLINE, 0)]);
        let target = create_partition(false, &[(DEADLINE + 500, DEADLINE + 7)]);
        assert_eq!(find_deadline_in_partitions(&[&target, &source], DEADLINE + 503), Some(None));
        assert_eq!(
            find_deadline_in_partitions(&[&target], DEADLINE + 503),
            Some(Some(DEADLINE + 7))
        );
    }

    #[test]
    fn a_cycle_of_records_ends() {
        let partition =
            create_partition(false, &[(DEADLINE, DEADLINE + 9), (DEADLINE + 9, DEADLINE)]);
        assert_eq!(find_deadline_in_partitions(&[&partition], DEADLINE), Some(Some(DEADLINE)));
    }

    #[test]
    fn a_client_record_overrides_only_its_own_journal() {
        let module = create_partition(
            false,
            &[(DEADLINE, 0), (DEADLINE, UndoRecord::CLIENT_DEADLINE_SENTINEL)],
        );
        let tool = create_partition(false, &[(DEADLINE, 0)]);
        for deadline in [DEADLINE, DEADLINE + 3] {
            assert_eq!(find_deadline_in_partitions(&[&module], deadline), None);
            assert_eq!(find_deadline_in_partitions(&[&module, &tool], deadline), Some(None));
        }
    }
}
