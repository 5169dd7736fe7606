//! Schedules the passes over the keyspace, and runs the stages between them.
//!
//! Short sample passes find the common shapes. One count pass then counts every key, verifies the
//! candidate patterns against it, and retains the unclassified keys. These are usually few, so they
//! are clustered and recounted from memory. Another full pass is needed only if they were too many
//! to retain, if a late shape's pattern may match keys already scanned, or if a shape is split.

use hashbrown::HashMap;

use super::classify::{ShapeEvidence, classify_shape};
use super::cluster::{AffixOutliers, Catalog, ClusteringRound, KeyPartition, SampleKey, ShapeId};
use super::cluster::{ShapeEntry, UnclassifiedSample, truncate_name};
use super::collect::{KeyMetadata, KeyspaceStats, Probe, RelatedKeyStats, SamplingMode};
use super::collect::{ObservedCounts, count_observations};
use super::input::{Options, ProbeResult, ScannedKey};
use super::render::ReportBuilder;
use super::report::Report;
use super::thresholds::*;
use super::verify::{ObservedKey, RuleProposer, RuleVerifier, may_match_template};
use crate::types::{Db, hash_key};

/// The caller's next action.
#[derive(Debug)]
pub enum Step {
    /// Call `run_step` again.
    Continue,
    /// Call `visit_key` for every key, complete every probe, then call `run_step`.
    Scan(Pass),
    Done(Box<Report>),
}

/// The purpose of a scan. Only `Count` reads sizes and returns probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Finds shapes in the first keys of each database.
    Sample,
    /// Counts every key, and verifies the candidate patterns.
    Count,
    /// Verifies the patterns of late shapes: those found after the count pass.
    Verify,
}

#[derive(Default)]
enum State {
    #[default]
    Initial,
    Scanning(Pass),
    /// Mining the unclassified keys of that pass.
    Clustering(Pass, ClusteringRound),
    /// Counting the retained keys under their late shapes.
    Recounting,
    /// Checking whether the shape at this index, or a later one, needs a verify pass.
    CheckingLateShape(usize),
    /// Adding these shapes to the report.
    Reporting(Vec<ShapeId>, Box<ReportBuilder>),
}

#[derive(Default)]
pub struct Audit {
    options: Options,
    /// Some database is not scanned, so each proposed rule must specify its own.
    requires_db: bool,
    state: State,
    passes: Vec<Pass>,
    /// The keys that the current pass has visited.
    key_count_by_db: HashMap<Db, u64>,
    sampling_mode: SamplingMode,
    catalog: Catalog,
    /// A buffer for the shapes that may match the current key.
    candidate_shapes: Vec<usize>,
    /// The number of shapes when the last count pass began.
    early_shape_count: usize,
    /// A template does not describe the middle of a truncated name.
    has_truncated_names: bool,
    unclassified_sample: UnclassifiedSample,
    /// All unclassified keys of the count pass, unless they were too many or too long.
    retained_keys: Option<Vec<(Box<[u8]>, KeyMetadata)>>,
    outliers: AffixOutliers,
    stats: KeyspaceStats,
    related_keys: RelatedKeyStats,
    verifier: RuleVerifier,
    /// `start_report` sets these two.
    observations_by_shape: HashMap<ShapeId, ObservedCounts>,
    max_idle_seconds: u64,
}

impl Audit {
    pub fn new(options: Options) -> Self {
        Self { requires_db: options.db_filter.is_some(), options, ..Self::default() }
    }

    /// Makes each proposed rule specify `db`. Call it if some database cannot be scanned.
    pub fn require_db_in_rules(&mut self) {
        self.requires_db = true;
    }

    /// Does at most about 1 ms of work. Do not call it during a scan, or after `Done`.
    pub fn run_step(&mut self) -> Step {
        self.state = match std::mem::take(&mut self.state) {
            State::Initial => self.start_pass(Pass::Sample),
            State::Scanning(Pass::Verify) => self.start_report(),
            State::Scanning(pass) => self.start_round(pass),
            State::Clustering(pass, round) if round.is_done() => self.finish_round(pass, &round),
            State::Clustering(pass, mut round) => {
                round.run_step(|shape| self.add_shape(shape));
                State::Clustering(pass, round)
            }
            State::Recounting => self.recount_retained_key(),
            State::CheckingLateShape(index) => self.check_late_shape(index),
            State::Reporting(mut shape_ids, mut builder) => {
                let Some(shape_id) = shape_ids.pop() else {
                    let report = builder.build_report(
                        &self.catalog,
                        &self.stats,
                        &self.options,
                        self.requires_db,
                    );
                    return Step::Done(Box::new(report));
                };
                self.report_shape(shape_id, &mut builder);
                State::Reporting(shape_ids, builder)
            }
        };
        if let State::Scanning(pass) = self.state { Step::Scan(pass) } else { Step::Continue }
    }

    /// Runs every step, for a caller that need not yield between them. `run_pass` does each scan.
    pub fn run_passes<E>(
        mut self,
        mut run_pass: impl FnMut(&mut Self, Pass) -> Result<(), E>,
    ) -> Result<Report, E> {
        loop {
            match self.run_step() {
                Step::Continue => {}
                Step::Scan(pass) => run_pass(&mut self, pass)?,
                Step::Done(report) => return Ok(*report),
            }
        }
    }

    /// Whether the current pass needs more keys of `db`. Call it before each batch.
    pub fn needs_db(&self, db: Db) -> bool {
        let is_sample_complete = matches!(self.state, State::Scanning(Pass::Sample))
            && self.key_count_by_db.get(&db) >= Some(&SAMPLE_PASS_KEY_COUNT);
        self.options.db_filter.is_none_or(|db_filter| db_filter == db) && !is_sample_complete
    }

    pub fn visit_key(&mut self, key: &ScannedKey) -> Option<Probe> {
        let State::Scanning(pass) = self.state else { return None };
        if key.ttl == Some(0) || !self.needs_db(key.db) {
            return None;
        }
        *self.key_count_by_db.entry(key.db).or_default() += 1;
        let is_included = self.options.match_pattern.iter().all(|glob| glob.matches(key.name));
        let partition = KeyPartition::from_key(key.name, key.db, key.key_type);
        let (name, has_ttl) = (truncate_name(key.name), key.ttl.is_some());
        self.catalog.find_candidates(&name, &mut self.candidate_shapes);
        let match_shape = || self.catalog.match_shape(&name, partition, &self.candidate_shapes);
        let shape_match = is_included.then(match_shape).flatten();
        let shape_index = shape_match.map(|(index, _)| index);
        let is_unclassified = is_included && shape_index.is_none();
        if let (Pass::Count, Some((index, name_match))) = (pass, shape_match)
            && let Some(outlier) = name_match.outlier
        {
            self.outliers.add_outlier(index, outlier, has_ttl);
        }
        if is_unclassified && pass != Pass::Verify {
            let create_sample = || (partition, SampleKey::new(&name, has_ttl));
            self.unclassified_sample.insert_item(hash_key(key.db, key.name), create_sample);
        }
        if pass == Pass::Sample {
            return None;
        }
        let is_truncated = name.len() < key.name.len();
        if is_truncated {
            // A pattern also matches against the middle of the name.
            self.catalog.find_candidates(key.name, &mut self.candidate_shapes);
        }
        let rule = self.options.policy.find_rule(key.db, key.name);
        let is_typical = !is_truncated
            && shape_match.is_some_and(|(_, name_match)| name_match.has_typical_ids());
        let observed_key = ObservedKey { name: key.name, partition, shape_index, is_typical, rule };
        self.verifier.check_key(&observed_key, &self.candidate_shapes);
        self.related_keys.add_key(key, partition.library, is_included);
        if pass == Pass::Verify || !is_included {
            return None;
        }

        self.has_truncated_names |= is_truncated;
        if is_unclassified && (is_truncated || self.unclassified_sample.has_overflowed()) {
            self.retained_keys = None;
        }
        let is_retained = is_unclassified && self.retained_keys.is_some();
        let mode = if is_retained { SamplingMode::Full } else { self.sampling_mode };
        let shape_id = ShapeId { partition, index: shape_index };
        let probe = self.stats.create_probe(key, shape_id, mode, &self.options);
        if probe.needs_bytes || probe.needs_idle_time || probe.needs_field_ttl {
            return Some(Probe { name: key.name.into(), ..probe });
        }
        self.stats.add_key(key.name, &probe.metadata, rule);
        self.retain_unclassified_key(key.name, &probe.metadata);
        None
    }

    pub fn complete_probe(&mut self, probe: Probe, result: ProbeResult) {
        let Probe { name, db, mut metadata, .. } = probe;
        metadata.set_probe_result(&name, result, &self.options);
        self.stats.add_key(&name, &metadata, self.options.policy.find_rule(db, &name));
        self.retain_unclassified_key(&name, &metadata);
    }

    fn retain_unclassified_key(&mut self, name: &[u8], metadata: &KeyMetadata) {
        if let (None, Some(keys)) = (metadata.shape_id.index, &mut self.retained_keys) {
            keys.push((name.into(), *metadata));
        }
    }

    fn start_pass(&mut self, pass: Pass) -> State {
        if pass == Pass::Count {
            self.early_shape_count = self.catalog.shapes().len();
            self.stats = KeyspaceStats::new(self.options.time);
            self.retained_keys = Some(Vec::new());
        }
        self.passes.push(pass);
        self.key_count_by_db.clear();
        State::Scanning(pass)
    }

    fn start_round(&mut self, pass: Pass) -> State {
        let key_counts = self.key_count_by_db.values();
        let is_small_keyspace = key_counts.clone().sum::<u64>() < SAMPLE_PASS_KEY_COUNT;
        self.sampling_mode =
            if is_small_keyspace { SamplingMode::Full } else { SamplingMode::Sampled };
        let is_full_scan = pass == Pass::Count || key_counts.max() < Some(&SAMPLE_PASS_KEY_COUNT);
        let sample = std::mem::take(&mut self.unclassified_sample);
        State::Clustering(pass, ClusteringRound::new(self.passes.len(), sample, is_full_scan))
    }

    /// Returns false if the shape exceeds a memory limit.
    fn add_shape(&mut self, shape: ShapeEntry) -> bool {
        let has_capacity = !self.catalog.is_full() && !self.verifier.is_full();
        if has_capacity {
            self.verifier.add_shape(&shape);
            self.catalog.add_shape(shape);
        }
        has_capacity
    }

    fn finish_round(&mut self, pass: Pass, round: &ClusteringRound) -> State {
        let pass_count = self.passes.iter().filter(|&&previous_pass| previous_pass == pass).count();
        if pass == Pass::Sample {
            // The next sample excludes the shapes just found, so it contains more of the rare ones.
            let should_resample = !round.is_exhaustive
                && (1..round.key_count).contains(&round.classified_count)
                && pass_count < MAX_SAMPLE_PASSES;
            return self.start_pass(if should_resample { Pass::Sample } else { Pass::Count });
        }
        if self.split_subshapes(pass_count <= MAX_COUNT_PASSES) {
            self.start_pass(Pass::Count)
        } else if self.retained_keys.is_some() && !self.stats.stats_by_shape.is_full() {
            self.stats.stats_by_shape.remove_unclassified_keys();
            State::Recounting
        } else if 2 * round.classified_count > round.key_count && pass_count < MAX_COUNT_PASSES {
            self.start_pass(Pass::Count)
        } else {
            self.start_report()
        }
    }

    /// Returns whether it added a subshape, which requires another count pass.
    fn split_subshapes(&mut self, can_recount: bool) -> bool {
        let subshapes = std::mem::take(&mut self.outliers)
            .find_subshapes(&self.catalog, |shape_id| {
                self.stats.stats_by_shape.get_ttl_counts(shape_id)
            });
        let previous_shape_count = self.catalog.shapes().len();
        for (parent_index, subshape) in subshapes {
            let is_split = can_recount && self.add_shape(subshape);
            self.verifier.record_subshape(parent_index, is_split);
        }
        self.catalog.shapes().len() > previous_shape_count
    }

    fn recount_retained_key(&mut self) -> State {
        let Some((name, mut metadata)) = self.retained_keys.as_mut().and_then(Vec::pop) else {
            return State::CheckingLateShape(self.early_shape_count);
        };
        let partition = metadata.shape_id.partition;
        self.catalog.find_candidates(&name, &mut self.candidate_shapes);
        let shape_match = self.catalog.match_shape(&name, partition, &self.candidate_shapes);
        let shape_index = shape_match.map(|(index, _)| index);
        let rule = self.options.policy.find_rule(partition.db, &name);
        let observed_key =
            ObservedKey { name: &name, partition, shape_index, is_typical: false, rule };
        self.verifier.check_key(&observed_key, &self.candidate_shapes);
        metadata.shape_id.index = shape_index;
        self.stats.stats_by_shape.add_key(&name, &metadata, rule);
        State::Recounting
    }

    /// A late shape has been verified against the retained keys only. That suffices if every other
    /// key belongs to an early shape whose names its patterns cannot match.
    fn check_late_shape(&mut self, index: usize) -> State {
        let shapes = self.catalog.shapes();
        let Some(shape) = shapes.get(index) else { return self.start_report() };
        let is_single_key = shape.template.is_exact() && self.key_count_by_db.len() == 1;
        let mut early_shapes = shapes[..self.early_shape_count].iter();
        let may_conflict = self.options.match_pattern.is_some()
            || self.has_truncated_names
            || early_shapes
                .any(|early_shape| may_match_template(&shape.template, &early_shape.template));
        if may_conflict && !is_single_key {
            return self.start_pass(Pass::Verify);
        }
        State::CheckingLateShape(index + 1)
    }

    fn start_report(&mut self) -> State {
        self.observations_by_shape = count_observations(&self.options.observations, &self.catalog);
        self.max_idle_seconds = self.stats.stats_by_shape.find_max_idle_seconds();
        let shape_ids = self.stats.stats_by_shape.shapes().keys().copied().collect();
        State::Reporting(shape_ids, Box::new(ReportBuilder::new(&self.options.policy)))
    }

    fn report_shape(&self, shape_id: ShapeId, builder: &mut ReportBuilder) {
        let stats = &self.stats.stats_by_shape.shapes()[&shape_id];
        let evidence = &ShapeEvidence {
            shape_id,
            stats,
            totals: stats.compute_totals(),
            catalog: &self.catalog,
            related_keys: &self.related_keys,
            observed_counts: self.observations_by_shape.get(&shape_id).copied().unwrap_or_default(),
            max_idle_seconds: self.max_idle_seconds,
            options: &self.options,
        };
        let mut recommendation = classify_shape(evidence);
        let (verifier, policy, requires_db) =
            (&self.verifier, &*self.options.policy, self.requires_db);
        RuleProposer { evidence, verifier, policy, requires_db }.propose_rule(&mut recommendation);
        builder.add_shape(evidence, &recommendation);
    }
}
