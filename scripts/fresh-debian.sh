#!/usr/bin/env bash
# Runs the README's two commands on this commit, in a minimal Debian that has only git and make.
#
#   scripts/fresh-debian.sh FOLDER [SUITE]
set -euo pipefail
cd "$(dirname "$0")/.."
root=$(realpath --canonicalize-missing "${1:?name a folder for the new system}")

if [[ -e $root ]]; then
  echo "$root exists; remove it, or name another folder" >&2
  exit 1
fi
debootstrap --variant=minbase --include=git,make "${2:-bookworm}" "$root" >/dev/null
git clone --quiet . "$root/halotile"
# This host's network may need its own certificates.
mkdir -p "$root/usr/local/share/ca-certificates"
cp -rL /usr/local/share/ca-certificates/. "$root/usr/local/share/ca-certificates"
commands=$(grep --max-count=2 '^make ' README.md)

# The mounts end with this namespace. /dev has no GPU.
# shellcheck disable=SC2016
unshare --mount bash -ec '
  mount --rbind "$1" "$1"
  mount -t proc proc "$1/proc"
  mount -t sysfs sysfs "$1/sys"
  mount -t tmpfs tmpfs "$1/dev/shm"
  mount -t devpts -o ptmxmode=666 devpts "$1/dev/pts"
  exec chroot "$1" env -i HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin \
    PIP_CERT=/etc/ssl/certs/ca-certificates.crt sh -ec "cd /halotile; $2"
' - "$root" "$commands"
