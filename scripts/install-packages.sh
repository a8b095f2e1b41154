#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that the named groups need, if any are missing.
#
#   scripts/install-packages.sh [--report] build|demo|test|bench|lint|fuzz|fresh...
#
# With --report it only says what is missing.
set -euo pipefail

# Version 22 passes over the system's headers, which makes it three times as fast.
tidy=clang-tidy
if apt-cache show clang-tidy-22 >/dev/null 2>&1; then tidy=clang-tidy-22; fi
fuzzer=(clang libclang-rt-dev)
if apt-cache show clang-22 >/dev/null 2>&1; then fuzzer=(clang-22 libclang-rt-22-dev); fi
# A Rust from rustup serves as well.
rust=() clippy=()
command -v cargo >/dev/null || rust=(cargo rustfmt)
cargo clippy --version >/dev/null 2>&1 || clippy=(rust-clippy)

report_only=false
wanted=()
for group in "$@"; do
  case $group in
    --report) report_only=true ;;
    build) wanted+=(g++ cmake ninja-build libcli11-dev libyaml-cpp-dev nlohmann-json3-dev
                    libpng-dev zlib1g-dev libjpeg-dev libwebp-dev) ;;
    demo) wanted+=(dataset-fashion-mnist) ;;
    test) wanted+=(libgtest-dev libgmock-dev pkg-config python3-venv ca-certificates
                   libgloo-dev iproute2 netbase abigail-tools "${rust[@]}") ;;
    bench) wanted+=(libbenchmark-dev python3-dev python3-venv ca-certificates) ;;
    lint) wanted+=(clang-format "$tidy" shellcheck "${clippy[@]}") ;;
    fuzz) wanted+=("${fuzzer[@]}" python3) ;;
    fresh) wanted+=(debootstrap git) ;;
    *) echo "$0: there is no group '$group'; use build, demo, test, bench, lint, fuzz or fresh" >&2; exit 2 ;;
  esac
done

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian or Ubuntu. If the next step fails, install your system's: ${wanted[*]}"
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  state=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null || true)
  [[ $state == installed* ]] || missing+=("$package")
done
[[ ${#missing[@]} -gt 0 ]] || exit 0

if $report_only; then
  echo "Missing packages: ${missing[*]}. 'make demo' installs them."
  exit 0
fi

as_root=()
if [[ $EUID -ne 0 ]]; then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing, and there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo)
fi
echo "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
# One unreachable extra source fails the update, and need not stop the install.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
