//! Tests the audit on in-memory keyspaces.

mod advice;
mod affixes;
mod bare_ids;
mod golden;
mod id_formats;
mod keyspace;
mod names;
mod properties;
mod real_keyspaces;
mod report;
mod rules;
mod rules_file;
mod signs;
