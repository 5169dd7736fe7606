# Functions and variables that the scripts share. It changes to the project's root directory.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

target_directory=$(realpath -m "${CARGO_TARGET_DIR:-target}")
module_path=$target_directory/release/libsafestr.so
tool_path=$target_directory/release/safestr

exit_with_error() {
    echo "safestr: $*" >&2
    exit 1
}

has_command() {
    command -v "$1" >/dev/null
}

check_port() {
    [[ $1 =~ ^[1-9][0-9]{0,4}$ ]] && [ "$1" -le 65535 ] || exit_with_error "PORT=$1 is not a port number"
}

is_port_in_use() {
    (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

run_as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Prints the path of REDIS_SERVER, or of the machine's redis-server. In Debian's redis-tools,
# redis-check-rdb is the server binary, and that package starts no service.
find_server() {
    if [ -n "${REDIS_SERVER:-}" ]; then
        command -v "$REDIS_SERVER" || exit_with_error "REDIS_SERVER=$REDIS_SERVER is not a program"
    elif has_command redis-server; then
        command -v redis-server
    elif has_command redis-check-rdb && has_command redis-cli; then
        mkdir -p "$target_directory/bin"
        ln -sf "$(command -v redis-check-rdb)" "$target_directory/bin/redis-server"
        ln -sf "$(command -v redis-cli)" "$target_directory/bin/redis-cli"
        echo "$target_directory/bin/redis-server"
    else
        return 1
    fi
}

# Builds the module without the tool. With --workspace, dependencies get the same features as in
# `make build`, so cargo reuses them.
build_module() {
    cargo build --release --locked --workspace --exclude safestr-testkit --lib
}

job_names=() job_pids=() job_logs=()

# Runs a command in the background, and buffers its output: start_job <name> <command>...
start_job() {
    local log_path
    log_path=$(mktemp)
    "${@:2}" >"$log_path" 2>&1 &
    job_names+=("$1") job_pids+=($!) job_logs+=("$log_path")
    trap wait_for_jobs EXIT
}

# Prints the output of each job once it has finished, and exits if any job has failed.
wait_for_jobs() {
    local index failed_jobs=()
    trap - EXIT
    for index in "${!job_pids[@]}"; do
        wait "${job_pids[index]}" || failed_jobs+=("${job_names[index]}")
        cat "${job_logs[index]}"
        rm "${job_logs[index]}"
    done
    job_names=() job_pids=() job_logs=()
    [ ${#failed_jobs[@]} = 0 ] || exit_with_error "failed: ${failed_jobs[*]}"
}

# install_conda_packages <directory> <package>...
install_conda_packages() {
    local prefix=$1
    shift
    has_command micromamba || exit_with_error "this needs micromamba (https://mamba.readthedocs.io) to get $*"
    echo "Installing $* from conda-forge into $prefix" >&2
    micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@" >&2
}

# Prints the path of a conda-forge server such as redis-7.0.12, and installs it on first use.
get_conda_server() {
    local prefix=$target_directory/servers/$1
    [ -x "$prefix/bin/redis-server" ] || install_conda_packages "$prefix" "${1%%-*}-server=${1#*-}"
    echo "$prefix/bin/redis-server"
}

# Prints the path of a server of the test matrix, and downloads it on first use. A name such as
# valkey-trixie is a Debian suite's server, and one such as valkey-9.0.3 is conda-forge's.
get_matrix_server() {
    local prefix=$target_directory/servers/$1
    if [[ ${1#*-} = [0-9]* ]]; then
        get_conda_server "$1"
        return
    elif [ ! -x "$prefix/bin/redis-server" ]; then
        echo "Unpacking ${1%%-*} from Debian ${1#*-} into $prefix" >&2
        scripts/debian-server.sh "$prefix" "${1#*-}" "${1%%-*}" >&2 || return
    fi
    echo "$prefix/bin/redis-server"
}

# Runs the server command in the arguments on a free port, and sets $port.
start_server() {
    temporary_directory=$(mktemp -d)
    local log_path=$temporary_directory/log
    trap stop_server EXIT
    # Only the server's own bind shows that a port is free, as other processes compete for it.
    while true; do
        port=$((20000 + RANDOM % 10000))
        : >"$log_path"
        "$@" --bind 127.0.0.1 --port $port --dir "$temporary_directory" >>"$log_path" &
        server_pid=$!
        while kill -0 $server_pid 2>/dev/null; do
            if grep -q 'Ready to accept connections' "$log_path"; then return; fi
            sleep 0.05
        done
        grep -q 'Address already in use' "$log_path" ||
            exit_with_error "the server did not start: $(cat "$log_path")"
    done
}

stop_server() {
    trap - EXIT
    kill $server_pid 2>/dev/null && wait $server_pid || true
    rm -rf "$temporary_directory"
}

# Prints a config file with another module path: print_config <module path> <config file>
print_config() {
    local line
    while IFS= read -r line; do
        echo "${line/#loadmodule .\/target\/release\/libsafestr.so/loadmodule "$1"}"
    done <"$2"
}

# install_tree <build directory> <destdir> <prefix>
install_tree() {
    local build_directory=$1 root_directory=$2$3 prefix=$3
    # The server refuses a module that is not executable.
    install -D -m 755 -t "$root_directory/lib/safestr" "$build_directory/libsafestr.so"
    install -D -m 755 -t "$root_directory/bin" "$build_directory/safestr"
    install_examples "$root_directory/share/safestr" "$prefix/lib/safestr/libsafestr.so"
    install_manual "$root_directory/share/doc/safestr"
    install_shell_support "$root_directory/share"
}

# Installs the man pages and the completions under a directory such as /usr/share.
install_shell_support() {
    install -D -m 644 -t "$1/man/man1" crates/cli/man/*.1
    install -D -m 644 -t "$1/bash-completion/completions" crates/cli/completions/safestr
    install -D -m 644 -t "$1/zsh/site-functions" crates/cli/completions/_safestr
    install -D -m 644 -t "$1/fish/vendor_completions.d" crates/cli/completions/safestr.fish
}

# install_examples <directory> <path to the module that the config files name>
install_examples() {
    local config
    install -D -m 644 -t "$1" contrib/*
    for config in redis.conf.example contrib/*.conf; do
        print_config "$2" "$config" >"$1/${config##*/}"
    done
}

install_manual() {
    install -D -m 644 -t "$1" README.md CHANGELOG.md LICENSE
    install -D -m 644 -t "$1/docs" docs/*.md
}
