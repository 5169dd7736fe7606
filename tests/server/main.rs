//! Tests against real servers: `redis-server` from the `PATH`, or `SAFESTR_SERVER`. The ignored
//! tests need another program or a particular build, and `make test-matrix` runs them.

mod ttl_loss;

mod acl;
mod allocations;
mod audit;
mod backport;
mod bad_input;
mod cluster;
mod db_option;
mod differential;
mod docs;
mod faults;
mod golden;
mod grace;
mod inspect;
mod journal;
mod lab;
mod lessons;
mod metadata;
mod modes;
mod monitoring;
mod non_interference;
mod observations;
mod other_module;
mod policy;
mod policy_store;
mod policy_sync;
mod prometheus;
mod random_writes;
mod renew;
mod replication;
mod safe_set;
mod shapes;
mod side_effects;
mod soundness;
mod sweep;
mod undo;
mod unfiltered_writes;
