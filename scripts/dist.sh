#!/usr/bin/env bash
# Builds a tarball and a .deb for each of these processors into dist/: dist.sh x86_64 aarch64
#
# A binary needs the glibc that it was linked against. So the compilers come from conda-forge,
# which pairs them with an old glibc for each processor.
. "$(dirname "$0")/lib.sh"

RUST_VERSION=1.94
GLIBC_VERSION=2.28
declare -A DEBIAN_ARCHITECTURES=([x86_64]=amd64 [aarch64]=arm64)

version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
toolchain_directory=$target_directory/toolchain-$RUST_VERSION-$GLIBC_VERSION
staging_directory=$target_directory/stage

# Leaves the module and the tool in $build_directory.
build_for_architecture() {
    local triple=$1-unknown-linux-gnu compiler_prefix=$toolchain_directory/bin/$1-conda-linux-gnu
    local name=${triple//-/_} sysroot=$toolchain_directory/$1-conda-linux-gnu/sysroot
    build_directory=$target_directory/dist/$triple/release
    # These flags replace any of the caller's, as a package must run on every such processor.
    env PATH="$toolchain_directory/bin:$PATH" \
        RUSTFLAGS="-C strip=debuginfo --remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo" \
        "CARGO_TARGET_${name^^}_LINKER=$compiler_prefix-gcc" "CC_$name=$compiler_prefix-gcc" "AR_$name=$compiler_prefix-ar" \
        "BINDGEN_EXTRA_CLANG_ARGS_$name=--sysroot=$sysroot" \
        cargo build --release --locked --target "$triple" --target-dir "$target_directory/dist"
    # This compiler makes a program look for libraries in the compiler's own directory first.
    "$toolchain_directory/bin/patchelf" --remove-rpath "$build_directory/libsafestr.so" "$build_directory/safestr"
}

pack_tarball() {
    local name=safestr-$version-linux-$1
    install -D -m 755 -t "$staging_directory/$name" "$build_directory/libsafestr.so" "$build_directory/safestr"
    install_examples "$staging_directory/$name" ./libsafestr.so
    install_manual "$staging_directory/$name"
    install_shell_support "$staging_directory/$name/share"
    tar --create --gzip --owner 0 --group 0 --directory "$staging_directory" --file "dist/$name.tar.gz" "$name"
}

pack_deb() {
    local root_directory=$staging_directory/deb-$1
    install_tree "$build_directory" "$root_directory" /usr
    mv "$root_directory/usr/share/doc/safestr/"{LICENSE,copyright}
    # Debian's zsh reads site-functions only under /usr/local.
    mv "$root_directory/usr/share/zsh/"{site-functions,vendor-completions}
    mkdir "$root_directory/DEBIAN"
    cat >"$root_directory/DEBIAN/control" <<CONTROL
Package: safestr
Version: $version
Architecture: $1
Maintainer: The safestr authors
Depends: libc6 (>= $GLIBC_VERSION), libgcc-s1 | libgcc1
Suggests: redis-server | valkey-server
Section: database
Priority: optional
Description: Redis module that enforces TTL rules by key pattern
 It refuses or repairs writes that would leave a key without a TTL, and gives
 older servers the compare-and-set commands of Redis 8.4. The safestr tool
 finds such keys on any server, and sets the rules of a whole cluster.
CONTROL
    # Older systems cannot unpack zstd, which is the default on Ubuntu.
    dpkg-deb --root-owner-group -Zxz --build "$root_directory" "dist/safestr_${version}_$1.deb" >/dev/null
}

[ $# -gt 0 ] || exit_with_error "name a processor: ${!DEBIAN_ARCHITECTURES[*]}"
for architecture; do
    [ -n "${DEBIAN_ARCHITECTURES[$architecture]:-}" ] || exit_with_error "$architecture is none of ${!DEBIAN_ARCHITECTURES[*]}"
done
has_command dpkg-deb || exit_with_error "this needs dpkg-deb"
scripts/setup.sh
[ -x "$toolchain_directory/bin/patchelf" ] || install_conda_packages "$toolchain_directory" "rust=$RUST_VERSION" patchelf \
    rust-std-{x86_64,aarch64}-unknown-linux-gnu gcc_impl_linux-{64,aarch64} \
    sysroot_linux-{64,aarch64}="$GLIBC_VERSION"

umask 022
rm -rf dist "$staging_directory"
mkdir -p dist
for architecture; do
    build_for_architecture "$architecture"
    pack_tarball "$architecture"
    pack_deb "${DEBIAN_ARCHITECTURES[$architecture]}"
done
(cd dist && sha256sum -- *.tar.gz *.deb | tee SHA256SUMS)
