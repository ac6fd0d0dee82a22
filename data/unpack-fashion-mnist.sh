#!/bin/sh
# Unpack Debian's copy of Fashion-MNIST into the given folder, without root and without touching the system.
set -eu
command -v apt-get >/dev/null
mkdir -p "$1"
target=$(cd "$1" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir -p lists/partial cache/archives/partial
private_apt() { apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" "$@" 2>/dev/null; }

echo "Looking for Debian's package dataset-fashion-mnist..."
private_apt update || true # one dead source need not stop the others
private_apt download dataset-fashion-mnist
dpkg -x dataset-fashion-mnist_*.deb .
mv usr/share/datasets/fashion-mnist/*.gz "$target"
