#!/bin/sh
# Builds the root folder of a small Debian with systemd, Python and a kernel. Needs root.
set -eu
root=${1:?usage: $0 FOLDER}

# apt's own mirror if this is a Debian, and otherwise debootstrap's default.
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)
rm -rf --one-file-system "$root"
mkdir -p "$root"
debootstrap --variant=minbase \
    --include=systemd,systemd-sysv,udev,dbus,libpam-systemd,python3-venv,linux-image-cloud-amd64 \
    bookworm "$root" ${mirror:+"$mirror"}
rm -f "$root"/var/cache/apt/archives/*.deb
