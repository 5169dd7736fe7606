#!/usr/bin/env bash
# Runs real client libraries against the module: test-clients.sh [--download-only]
# The tests are in tests/clients, and the downloads go to target/clients.
. "$(dirname "$0")/lib.sh"

BACKPORT_SERVERS=(redis-6.2.6 redis-7.0.12)
ALL_SERVERS=("${BACKPORT_SERVERS[@]}" redis-7.2.11 redis-7.4.7 redis-8.8.0 valkey-9.1.0)

test_directory=$PWD/tests/clients
download_directory=$target_directory/clients
python_path=$download_directory/venv/bin/python
redis_py_version=$(sed -n 's/^redis==//p' "$test_directory/requirements.txt")
redis_py_directory=$download_directory/redis-$redis_py_version
export PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONPYCACHEPREFIX=$download_directory/pycache

download_dependencies() {
    has_command python3 && has_command node && has_command npm ||
        exit_with_error "this needs Python 3.11+, Node.js 20+ and npm"
    mkdir -p "$download_directory"
    [ -x "$download_directory/venv/bin/pip" ] || python3 -m venv "$download_directory/venv"
    "$python_path" -m pip install --quiet --no-compile --requirement "$test_directory/requirements.txt"
    if [ ! -d "$redis_py_directory" ]; then
        # Only the source package has redis-py's tests.
        "$python_path" -m pip download --quiet --no-deps --no-binary redis \
            --dest "$download_directory" "redis==$redis_py_version"
        tar -xzf "$redis_py_directory.tar.gz" -C "$download_directory"
    fi
    npm install --prefix "$download_directory" --loglevel error --no-audit --no-fund \
        --ignore-scripts --save-exact redis@6.4.0 bullmq@6.9.0 ioredis@6.2.0
    for server_name in "${ALL_SERVERS[@]}"; do get_conda_server "$server_name" >/dev/null; done
}

run_pytest() {
    PYTHONPATH=$test_directory "$python_path" -m pytest --quiet --timeout 60 -p no:cacheprovider \
        -p no_skips -o asyncio_default_fixture_loop_scope=function "$@"
}

run_node() {
    NODE_PATH=$download_directory/node_modules node --test-reporter spec "$1"
}

run_redis_py_tests() (
    cd "$redis_py_directory"
    run_pytest -p redis_py_plugin -o log_cli=false -o filterwarnings=ignore --protocol "$1" \
        --redis-url "$SAFESTR_URL" --redis-mod-url "$SAFESTR_URL" \
        tests/test_commands.py tests/test_asyncio/test_commands.py
)

# run_suite <title> <command>...
run_suite() {
    echo "=== $server_name: $1"
    "${@:2}" || failed_suites+=("$1;")
}

run_backport_suites() {
    run_suite "redis-py's own tests, RESP2" run_redis_py_tests 2
    run_suite "redis-py's own tests, RESP3" run_redis_py_tests 3
    run_suite "redis-py, SET NX GET and INFO" run_pytest "$test_directory/test_redis_py.py"
    run_suite node-redis run_node "$test_directory/node-redis.cjs"
}

run_framework_suites() {
    run_suite "Django, limits, RQ and Celery" \
        run_pytest "$test_directory"/test_{django,limits,rq,celery}.py
    run_suite BullMQ run_node "$test_directory/bullmq.cjs"
}

# Runs a function of suites on a new server that has the module and no rules:
#   run_on_server <server name> <function>
run_on_server() {
    local server_name=$1 failed_suites=()
    start_server "$(get_conda_server "$server_name")" --save '' --loadmodule "$module_path"
    SAFESTR_URL=redis://127.0.0.1:$port "$2"
    stop_server
    [ ${#failed_suites[@]} = 0 ] || exit_with_error "failed on $server_name: ${failed_suites[*]}"
}

download_dependencies
[ "${1:-}" != --download-only ] || exit 0
[ -n "${SAFESTR_MODULE:-}" ] || build_module
module_path=$(realpath -e "${SAFESTR_MODULE:-$module_path}")

# The suites mostly wait, so all servers are tested in parallel.
for server_name in "${BACKPORT_SERVERS[@]}"; do
    start_job "$server_name-backport" run_on_server "$server_name" run_backport_suites
done
for server_name in "${ALL_SERVERS[@]}"; do
    start_job "$server_name-frameworks" run_on_server "$server_name" run_framework_suites
done
wait_for_jobs
echo "All client tests passed."
