#!/usr/bin/env bash
# Downloads redis_exporter and promtool, unless the PATH has them, and prints the directory to add to it.
# Debian's packages are unpacked, not installed, since they would start services.
. "$(dirname "$0")/lib.sh"

output_directory=$target_directory/prometheus

# ensure_program <program> <package>...: unpacks the first package that this suite has.
ensure_program() {
    local program=$1
    shift
    if has_command "$program" || [ -x "$output_directory/usr/bin/$program" ]; then return; fi
    has_command apt-get || exit_with_error "please put $program on the PATH"
    echo "Unpacking Debian's $program into $output_directory" >&2
    mkdir -p "$output_directory"
    download_first_package "$@" 2>/dev/null || { run_as_root apt-get update -qq >&2 && download_first_package "$@"; } ||
        exit_with_error "cannot download $program"
    dpkg-deb --extract "$output_directory/$package"_*.deb "$output_directory"
    rm "$output_directory/$package"_*.deb
}

# Sets $package to the name of the package that it has downloaded.
download_first_package() {
    for package; do (cd "$output_directory" && apt-get download -qq "$package" >&2) && return; done
    return 1
}

ensure_program prometheus-redis-exporter prometheus-redis-exporter
# Before Debian 13, promtool is part of the server's package.
ensure_program promtool promtool prometheus
echo "$output_directory/usr/bin"
