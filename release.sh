#!/usr/bin/env bash
# Builds all files of a release into dist/: a wheel and a static `probe` for x86-64 and for aarch64, and the source
# distribution. It runs on x86-64 Linux and needs micromamba, with which it fetches its own compilers.
set -euo pipefail
cd "$(dirname "$0")"
tools=$PWD/target/release-tools

if [ ! -e "$tools/installed" ]; then
    micromamba create -q -y -p "$tools" -c conda-forge python=3.12 pip rust=1.90 rust-std-aarch64-unknown-linux-gnu \
        gcc_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28 sysroot_linux-64=2.28
    "$tools/bin/python" -m pip install --quiet --root-user-action ignore 'maturin[zig]>=1.9.4,<2' auditwheel
    touch "$tools/installed"
fi
export PATH=$tools/bin:$PATH
# The messages of panics would otherwise hold the builder's folders.
export RUSTFLAGS="--remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo --remap-path-prefix=$PWD=probe"

version=$(cargo pkgid -p probe-cli | sed 's/.*[#@]//')
rm -f dist/precision_probe-* dist/probe-* dist/SHA256SUMS
for machine in x86_64 aarch64; do
    target=$machine-unknown-linux-gnu
    # zig links against the symbols of glibc 2.17, whatever this machine has.
    maturin build --release --locked --zig --target "$target" --target-dir target/wheels --compatibility manylinux_2_17 --out dist
    # zig has no static glibc, so gcc links this one. That gcc adds a search path, on which a relocatable static
    # program crashes.
    gcc=$machine-conda-linux-gnu-gcc
    env "CC_$target=$gcc" "AR_$target=$gcc-ar" cargo rustc --release --locked --target "$target" --target-dir target/static \
        -p probe-cli --bin probe -- -C linker="$gcc" -C target-feature=+crt-static -C relocation-model=static -C strip=symbols
    cp "target/static/$target/release/probe" "dist/probe-$version-$machine"
done
maturin sdist --out dist
(cd dist && sha256sum precision_probe-* probe-* >SHA256SUMS)
ls -l dist
