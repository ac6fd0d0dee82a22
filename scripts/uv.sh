#!/bin/sh
# Runs uv, which finds or downloads the interpreter in .python-version. Without uv on PATH, pip installs it into .uv/.
set -eu
command -v uv >/dev/null && uv --version >/dev/null 2>&1 && exec uv "$@"

uv_directory="$(cd "$(dirname "$0")/.." && pwd)/.uv"
# From /, since pyenv would refuse to run python3 beside a .python-version that it has not installed.
if [ ! -x "$uv_directory/bin/uv" ] && ! (cd / && python3 -m pip install --quiet --target "$uv_directory" uv) 2>/dev/null; then
  echo "error: 'python3 -m pip install uv' failed. Install uv (https://docs.astral.sh/uv/) and run this again." >&2
  exit 1
fi
exec "$uv_directory/bin/uv" "$@"
