#!/usr/bin/env bash
# Runs the CPU back end's tests as AArch64 code under qemu-user, once for each of Arm's instruction sets.
# It needs Debian 12's qemu-user-static, and no root. The first run fetches Debian's arm64 Python and PyPI's
# aarch64 wheels into build/aarch64. Arguments replace the tests, as in: tools/test_aarch64.sh tests/language
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build/aarch64

fetch() {
    rm -rf "$root" && mkdir -p "$root"/apt/{lists,archives}/partial && touch "$root/apt/status"
    local apt=(
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$root/apt"
        -o Dir::State::Lists="$root/apt/lists" -o Dir::State::status="$root/apt/status"
    )
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6 zlib1g libzstd1
    for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    "${PYTHON:-python3}" -m pip install --quiet --target "$root/wheels" --only-binary :all: --python-version 3.11 \
        --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 \
        numpy 'ml_dtypes!=0.7.0' 'llvmlite==0.50.*' pytest
    # With this as sys.executable, a test can start another Python.
    cat > "$root/python" <<'END'
#!/bin/sh
root=$(dirname "$0")
PYTHONHOME=$root/usr exec qemu-aarch64-static -L "$root" -0 "$0" "$root/usr/bin/python3.11" "$@"
END
    chmod +x "$root/python"
}

[ -x "$root/python" ] || fetch
export PYTHONPATH=$PWD/src:$root/wheels
unset JOINTMATRIX_CPU

# The arguments: qemu's processor, the instruction set that the library must choose on it, and pytest's.
run() {
    echo "$2 on $1"
    QEMU_CPU=$1 JOINTMATRIX_TEST_CPU=$2 "$root/python" -m pytest -q -p no:cacheprovider "${@:3}"
}

on_each_set() {
    run cortex-a72 neon "$@"
    run neoverse-n1 neondot "$@"
    JOINTMATRIX_CPU=neoni8mm run "$newest" neoni8mm "$@"  # qemu has no processor with i8mm and no bf16
    run "$newest" neonbf16 "$@"
}

newest=max,pauth-impdef=on
if [ $# -gt 0 ]; then
    on_each_set "$@"
else
    on_each_set --thorough tests/backends/cpu -k 'neon and not real_code and not vector_instruction'
    for chip in "cortex-a72 neon" "$newest neonbf16"; do
        run $chip tests/backends/cpu -k 'not neon and not avx and not amx'
    done
fi
