#!/usr/bin/env bash
# Runs the benchmark's tables (all, or those named) on Redis 7.0 or on REDIS_SERVER.
. "$(dirname "$0")/lib.sh"

SAFESTR_SERVER=${REDIS_SERVER:-$(get_conda_server redis-7.0.12)}
SAFESTR_REFERENCE=$(get_conda_server redis-8.8.0)
export SAFESTR_SERVER SAFESTR_REFERENCE
"$SAFESTR_SERVER" --version
cargo bench --locked --quiet --bench speed --no-run
[ $# -gt 0 ] || set -- commands traffic rules worst-cases changes tool-sweep operators background audit latency snapshots
for table; do
    bench_command=(cargo bench --locked --quiet --bench speed -- "$table")
    if [[ $table = tool-sweep ]]; then
        python3 -m venv "$target_directory/bench-venv"
        "$target_directory/bench-venv/bin/pip" install --quiet --disable-pip-version-check \
            "$(grep '^redis==' tests/clients/requirements.txt)" hiredis
    fi
    # These tables measure differences that are smaller than the cost of CPU migration.
    if [[ $table = traffic || $table = rules || $table = worst-cases ]] && taskset -c 1 true 2>/dev/null; then
        SAFESTR_WRAPPER="taskset -c 1" taskset -c 0 "${bench_command[@]}"
    else
        "${bench_command[@]}"
    fi
done
