#!/usr/bin/env bash
# Runs the server and tool tests, including the ignored ones, against each of these servers:
#   test-matrix.sh [--download-only] redis-7.0.12 ...
. "$(dirname "$0")/lib.sh"

PATH=$PATH:$(scripts/prometheus-tools.sh)
SAFESTR_REFERENCE=$(get_conda_server redis-8.8.0)
export SAFESTR_REFERENCE SAFESTR_SERVER
if [ "${1:-}" = --download-only ]; then
    for server_name in "${@:2}"; do get_matrix_server "$server_name" >/dev/null; done
    exit
fi

build_module
failed_servers=()
for server_name; do
    SAFESTR_SERVER=$(get_matrix_server "$server_name")
    echo "=== $server_name: $("$SAFESTR_SERVER" --version)"
    # shellcheck disable=SC2086 # FILTER may hold several words
    cargo test --locked --quiet --test server --test tool --no-fail-fast -- \
        --include-ignored ${FILTER:-} || failed_servers+=("$server_name")
done
[ ${#failed_servers[@]} = 0 ] || exit_with_error "tests failed on ${failed_servers[*]}"
