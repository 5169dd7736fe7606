//! Measures server CPU per operation against Lua, the server without the module, and Redis 8.8. The
//! arguments select tables by name. See docs/performance.md.

mod audit;
mod background;
mod changes;
mod commands;
mod latency;
mod measure;
mod operators;
mod snapshots;
mod tool_sweep;
mod traffic;
mod worst_cases;

fn main() {
    let tables: [(&str, fn()); 11] = [
        ("commands", commands::print_table),
        ("traffic", traffic::print_table),
        ("rules", traffic::print_rules_table),
        ("worst-cases", worst_cases::print_table),
        ("changes", changes::print_table),
        ("tool-sweep", tool_sweep::print_table),
        ("operators", operators::print_table),
        ("background", background::print_table),
        ("audit", audit::print_table),
        ("latency", latency::print_table),
        ("snapshots", snapshots::print_table),
    ];
    let selected_names: Vec<_> =
        std::env::args().skip(1).filter(|arg| !arg.starts_with("--")).collect();
    for (name, print_table) in tables {
        if selected_names.is_empty()
            || selected_names.iter().any(|selected_name| selected_name == name)
        {
            print_table();
        }
    }
}
