#!/usr/bin/env bash
# Runs the servers of docs/lab.md, one a student, on consecutive ports, or resets running ones:
#   lab.sh run <students> <first port> <address>
#   lab.sh reset <students> <first port>
#
# `run` stays in the foreground as the parent of every server, and nothing else signals one. So no
# stale process id can signal another program: `reset` only leaves a request in the server's directory.
. "$(dirname "$0")/lib.sh"

action=$1 student_count=$2 first_port=$3 address=${4:-127.0.0.1}
[[ $student_count =~ ^[1-9][0-9]{0,2}$ ]] || exit_with_error "STUDENTS=$student_count is not a number from 1 to 999"
check_port "$first_port"
last_port=$((first_port + student_count - 1))
[ $last_port -le 65535 ] || exit_with_error "$student_count ports from PORT=$first_port go past 65535"
[[ $address =~ ^[0-9a-fA-F.:]+$ ]] || exit_with_error "BIND=$address is not an IP address"
ports=$(seq "$first_port" $last_port)

# These are indexed by port.
pids=() passwords=()

# Each server has the directory $directory_prefix-<port>, in which supervisor.pid holds the process
# id of `lab.sh run`.
directory_prefix=$target_directory/run/lab

has_running_supervisor() {
    [ -f "$directory_prefix-$1/supervisor.pid" ] && kill -0 "$(cat "$directory_prefix-$1/supervisor.pid")" 2>/dev/null
}

# Deletes any data and config that the previous server on the port has written.
start_student_server() {
    local port=$1 data_directory=$directory_prefix-$1/data
    rm -rf "$data_directory"
    mkdir -p "$data_directory"
    print_config "$module_path" contrib/lab.conf | replace_passwords "${passwords[port]:-}" >"$data_directory/redis.conf"
    : >"$data_directory/log"
    "$server_path" "$data_directory/redis.conf" --bind "$address" --port "$port" --dir "$data_directory" >>"$data_directory/log" 2>&1 &
    pids[port]=$!
    until grep -q 'Ready to accept connections' "$data_directory/log"; do
        is_server_running "$port" || exit_with_error "the server on port $port did not start: $(tail -n 5 "$data_directory/log")"
        sleep 0.02
    done
}

replace_passwords() {
    if [ -n "$1" ]; then sed "s/>[a-z]*-password/>$1/"; else cat; fi
}

is_server_running() {
    kill -0 "${pids[$1]}" 2>/dev/null
}

# A server that is stuck in a student's script ignores SIGTERM, and it has no data to save.
stop_student_server() {
    if is_server_running "$1"; then kill -KILL "${pids[$1]}" || true; fi
    wait "${pids[$1]}" || true
} 2>/dev/null

stop_all_servers() {
    trap '' INT TERM HUP
    for port in "${!pids[@]}"; do
        stop_student_server "$port"
        rm -rf "$directory_prefix-$port"
    done
}

run_lab() {
    server_path=$(find_server) || exit_with_error "this needs redis-server; REDIS_SERVER can name one"
    for port in $ports; do
        ! has_running_supervisor "$port" || exit_with_error "make lab already runs a server on port $port; choose another PORT"
        ! is_port_in_use "$port" || exit_with_error "port $port is in use; choose another PORT"
    done
    umask 077
    trap stop_all_servers EXIT
    trap 'exit 0' INT TERM HUP

    for port in $ports; do
        # The lab's own passwords are public, which is safe only while no other machine can connect.
        [ "$address" = 127.0.0.1 ] || passwords[port]=$(od -An -N8 -tx1 /dev/urandom | tr -d ' \n')
        rm -rf "$directory_prefix-$port"
        mkdir -p "$directory_prefix-$port"
        echo $$ >"$directory_prefix-$port/supervisor.pid"
        start_student_server "$port"
    done
    local host=$address
    case $address in 0.0.0.0 | ::) host=$(uname -n) ;; esac
    for port in $ports; do
        printf 'Student %-3d redis-cli -h %s -p %d%s\n' $((port - first_port + 1)) "$host" "$port" \
            "${passwords[port]:+   password ${passwords[port]}}"
    done
    echo "The lab is running. Ctrl-C stops it."

    while sleep 0.2; do
        for port in $ports; do
            if [ -e "$directory_prefix-$port/reset" ] || ! is_server_running "$port"; then
                stop_student_server "$port"
                start_student_server "$port"
                rm -f "$directory_prefix-$port/reset"
                echo "The server on port $port has been reset."
            fi
        done
    done
}

reset_servers() {
    # The Makefile has a variable of this name, so it may not have started at zero.
    SECONDS=0
    for port in $ports; do
        has_running_supervisor "$port" || exit_with_error "make lab runs no server on port $port"
    done
    for port in $ports; do : >"$directory_prefix-$port/reset"; done
    for port in $ports; do
        while [ -e "$directory_prefix-$port/reset" ] && has_running_supervisor "$port"; do
            [ $SECONDS -lt $((30 + student_count)) ] || exit_with_error "the make lab of port $port does not respond"
            sleep 0.05
        done
        has_running_supervisor "$port" || exit_with_error "make lab ended before it had reset port $port"
        echo "Reset the server on port $port."
    done
}

case $action in
    run) run_lab ;;
    reset) reset_servers ;;
    *) die "usage: lab.sh run|reset <students> <first port> [<address>]" ;;
esac
