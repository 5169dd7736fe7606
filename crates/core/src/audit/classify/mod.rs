//! Classifies a shape as `leak`, `keep` or `unknown`.

mod advice;
mod library;
mod name_signs;
mod shape_evidence;
mod signs;

pub use advice::{Recommendation, classify_shape};
pub use shape_evidence::ShapeEvidence;
