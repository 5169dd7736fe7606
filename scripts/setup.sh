#!/usr/bin/env bash
# Installs the missing build dependencies. The argument "server" adds redis-server, and "test" the
# programs that the tests run.
. "$(dirname "$0")/lib.sh"

has_any_file() {
    for pattern; do compgen -G "$pattern" >/dev/null && return; done
    return 1
}

has_command cargo || exit_with_error "this needs Rust: https://rustup.rs"

packages=()
has_command cc && has_any_file /usr/include/stdio.h || packages+=(gcc libc6-dev)
[ -n "${LIBCLANG_PATH:-}" ] || {
    has_any_file '/usr/lib/llvm*/lib/libclang.so*' '/usr/lib*/libclang.so*' &&
        has_any_file '/usr/lib/llvm*/lib/clang/*/include/stddef.h' '/usr/lib*/clang/*/include/stddef.h'
} || packages+=(libclang-dev)
[ "${1:-}" != server ] || find_server >/dev/null || packages+=(redis-tools)
[ "${1:-}" != test ] || has_command openssl || packages+=(openssl)
[ ${#packages[@]} -gt 0 ] || exit 0

has_command apt-get && { [ "$(id -u)" = 0 ] || has_command sudo; } ||
    exit_with_error "please install these (as Debian names them), then try again: ${packages[*]}"
echo "Installing with apt-get: ${packages[*]}. None of them starts a service."
run_as_root apt-get update -qq
run_as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
