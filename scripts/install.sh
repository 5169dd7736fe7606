#!/usr/bin/env bash
# Installs the module, the tool, the examples and the manual:
#   install.sh <destdir> <prefix> [directory for a second copy of the module]
destdir=${1:+$(realpath -m "$1")} prefix=${2%/} service_module_directory=${3:-}
. "$(dirname "$0")/lib.sh"

# Under sudo, cargo is usually not in PATH. In that case, this installs the existing build.
if has_command cargo; then
    scripts/setup.sh
    cargo build --release --locked
fi
[ -f "$module_path" ] && [ -f "$tool_path" ] || exit_with_error "run make build first"

umask 022
install_tree "$target_directory/release" "$destdir" "$prefix"
echo "Installed $destdir$prefix/lib/safestr/libsafestr.so and $destdir$prefix/bin/safestr"

[ -n "$service_module_directory" ] || exit 0
# A user who may write only to the prefix still gets a complete installation there.
if install -D -m 755 -t "$destdir$service_module_directory" "$module_path"; then
    install_examples "$destdir$prefix/share/safestr" "$service_module_directory/libsafestr.so"
    echo "For a systemd service, use: loadmodule $service_module_directory/libsafestr.so"
else
    echo "For a systemd service, add ExecPaths=$prefix/lib/safestr to its unit" >&2
fi
