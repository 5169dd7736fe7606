#!/usr/bin/env bash
# Unpacks a server from another Debian suite, with that suite's libraries, and installs nothing:
#   debian-server.sh <directory> <suite> <redis|valkey|redict>
# <directory>/bin/redis-server and redis-cli then run it through the suite's own loader.
. "$(dirname "$0")/lib.sh"

output_directory=$1 suite=$2 product=$3
has_command apt-get || exit_with_error "the servers from Debian's suites need apt-get"
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT

get_archive_url() {
    # shellcheck disable=SC2016 # apt expands this itself
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' | grep -v security | sed -n 1p
}
[ -n "$(get_archive_url)" ] || run_as_root apt-get update -qq
keyring_path=/usr/share/keyrings/debian-archive-keyring.gpg
# A backport builds on its stable suite.
for suite_name in $suite ${suite%-backports}; do echo "deb [signed-by=$keyring_path] $(get_archive_url) $suite_name main"; done |
    sort -u >"$temporary_directory/sources.list"
mkdir -p "$temporary_directory"/{lists,archives}/partial "$temporary_directory/none"
: >"$temporary_directory/status"
cat >"$temporary_directory/apt.conf" <<CONF
Dir::Etc::SourceList "$temporary_directory/sources.list";
Dir::Etc::SourceParts "$temporary_directory/none";
Dir::State::Lists "$temporary_directory/lists";
Dir::State::Status "$temporary_directory/status";
Dir::Cache "$temporary_directory";
Debug::NoLocking "true";
APT::Sandbox::User "$(id -un)";
CONF
apt-get -qq -c "$temporary_directory/apt.conf" update
apt-get -qq -c "$temporary_directory/apt.conf" install --yes --download-only --no-install-recommends \
    --target-release "$suite" "$product-tools" libgcc-s1 >/dev/null

root_directory=$output_directory/root
mkdir -p "$root_directory" "$output_directory/bin"
for package in "$temporary_directory"/archives/*.deb; do dpkg-deb --extract "$package" "$root_directory"; done
triplet=$(uname -m)-linux-gnu
loader_path=$(find "$root_directory" -type f -name 'ld-linux-*.so.*' -print -quit)

# write_wrapper <name> <program in the package>. The server's mode depends on its argv[0].
write_wrapper() {
    cat >"$output_directory/bin/$1" <<SCRIPT
#!/bin/sh
exec "$loader_path" --library-path "$root_directory/usr/lib/$triplet:$root_directory/lib/$triplet" --argv0 $1 "$root_directory/usr/bin/$2" "\$@"
SCRIPT
    chmod +x "$output_directory/bin/$1"
}
write_wrapper redis-cli "$product-cli"
write_wrapper redis-server "$product-check-rdb"
