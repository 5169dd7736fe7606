//! The audit: groups keys into shapes, reports their memory, and proposes rules that it has
//! verified against every key. Its memory use does not grow with the number of keys.
//!
//! It does no I/O. The caller scans the keys whenever [`Audit::run_step`] requests a pass:
//!
//! ```
//! use safestr_core::audit::{Audit, Options, ScannedKey, Step};
//! use safestr_core::types::KeyType;
//!
//! let mut audit = Audit::new(Options::default());
//! let report = loop {
//!     match audit.run_step() {
//!         Step::Continue => {}
//!         Step::Scan(_) => (0..100).map(|id| format!("thumb:{id}")).for_each(|name| {
//!             let (name, key_type) = (name.as_bytes(), KeyType::String);
//!             let key = ScannedKey { name, db: 0, key_type, ttl: None, length: None, bytes: None };
//!             if let Some(probe) = audit.visit_key(&key) {
//!                 audit.complete_probe(probe, Default::default());
//!             }
//!         }),
//!         Step::Done(report) => break report,
//!     }
//! };
//! assert_eq!(report.unruled_shapes[0].rule.as_deref(), Some("thumb:* audit"));
//! ```
//!
//! `driver` runs the stages `cluster`, `collect`, `classify`, `verify` and `render`. A stage imports
//! only earlier ones. Samples are selected by a hash of the name, so key order does not affect the
//! report, except that a sample pass reads only the start of a large database.

mod bottom_k;
mod classify;
mod cluster;
mod collect;
mod driver;
mod evidence;
pub mod format;
mod histogram;
mod input;
mod libraries;
mod library_index;
mod render;
mod report;
mod server;
mod thresholds;
mod verify;
mod words;

pub use collect::{MAX_EMBEDDED_USAGE, Probe, add_name_to_usage};
pub use driver::{Audit, Pass, Step};
pub use evidence::Sign;
pub use histogram::Histogram;
pub use input::{Options, ProbeResult, ScannedKey, ShapeLimit};
pub use libraries::LIBRARIES;
pub use library_index::is_kept_by_library;
pub use render::{TextLayout, Value};
pub use report::{Advice, AdviceTotals, LargeKey, LibraryTotals, NextStep, Report, RuleReport};
pub use report::{Shape, SweepPreview};
pub use server::{ServerInfo, ServerReport};
