#!/usr/bin/env bash
# Runs a server in the foreground: run.sh <config file> <port>
. "$(dirname "$0")/lib.sh"

config_path=$1 port=$2
check_port "$port"
! is_port_in_use "$port" || exit_with_error "port $port is in use; choose another one, as in PORT=$((port % 65535 + 1))"

# The server gets a copy, so that CONFIG REWRITE does not change the original.
data_directory=$target_directory/run/$(basename "$config_path")-$port
mkdir -p "$data_directory"
print_config "$module_path" "$config_path" >"$data_directory/redis.conf"
echo "Data is in $data_directory. Connect with: redis-cli -p $port"
exec "$(find_server)" "$data_directory/redis.conf" --port "$port" --dir "$data_directory"
