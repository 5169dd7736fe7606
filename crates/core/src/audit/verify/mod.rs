//! Finds a rule for a shape that covers no key of another shape.

mod patterns;
mod proposal;
mod verifier;

pub use patterns::may_match_template;
pub use proposal::RuleProposer;
pub use verifier::{ObservedKey, RuleVerifier};
