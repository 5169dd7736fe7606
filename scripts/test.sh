#!/usr/bin/env bash
# Runs the tests against the machine's redis-server: test.sh [<filter>...]
. "$(dirname "$0")/lib.sh"

SAFESTR_SERVER=$(find_server)
export SAFESTR_SERVER
# The release build ends in a long single-threaded step, so it runs beside the build of the tests.
build_module &
build_pid=$!
cargo test --locked --no-run || { wait $build_pid; exit 1; }
wait $build_pid
cargo test --locked -- "$@"
