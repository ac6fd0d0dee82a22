#!/bin/sh
# Installs Stillhouse into an environment of its own, and puts `stillhouse` and `dvc` on PATH.
# Usage: sh install.sh [WHEEL | git+URL]. The default source is this checkout.
set -eu
checkout=$(cd "$(dirname "$0")" && pwd)

is_on_path() { case ":$PATH:" in *":$1:"*) return 0 ;; *) return 1 ;; esac; }

if [ -z "${UV_TOOL_BIN_DIR:-}" ]; then
  UV_TOOL_BIN_DIR="$HOME/.local/bin"
  if ! is_on_path "$UV_TOOL_BIN_DIR" && is_on_path /usr/local/bin && [ -w /usr/local/bin ]; then
    UV_TOOL_BIN_DIR=/usr/local/bin
  fi
fi
export UV_TOOL_BIN_DIR

sh "$checkout/scripts/uv.sh" tool install --quiet --python "$(cat "$checkout/.python-version")" --compile-bytecode \
  --constraints "$checkout/constraints.txt" --reinstall-package stillhouse --with-executables-from dvc "${1:-$checkout}"
echo "Installed stillhouse and dvc in $UV_TOOL_BIN_DIR."
if ! is_on_path "$UV_TOOL_BIN_DIR"; then
  sh "$checkout/scripts/uv.sh" tool update-shell
  echo "New terminals will find them. In this one, run: export PATH=\"$UV_TOOL_BIN_DIR:\$PATH\""
fi
