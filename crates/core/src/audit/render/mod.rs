//! Builds the report, and renders it as values, text or a rules file.

mod builder;
mod layout;
mod rules_file;
mod text;
mod value;

pub use builder::ReportBuilder;
pub use layout::TextLayout;
pub use value::Value;
