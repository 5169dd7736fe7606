#!/usr/bin/env bash
# Runs the README's first transcript against a temporary server.
. "$(dirname "$0")/lib.sh"

server_path=$(find_server)
mkdir -p "$target_directory/run"
print_config "$module_path" redis.conf.example >"$target_directory/run/demo.conf"
start_server "$server_path" "$target_directory/run/demo.conf"

sed -n '/^> /,/^```/ { /^```/q; s/^> //p }' README.md | while IFS= read -r command; do
    echo "> $command"
    echo "$command" | "$(dirname "$server_path")/redis-cli" -p "$port" --no-raw
done
