#!/bin/sh
# Starts a stage for DVC: run-stage.sh STAGE [DATASET]

# Use the project's environment even when it is not activated. A fresh clone uses that of the `stillhouse` on PATH.
python="${DVC_ROOT:-.}/.venv/bin/python"
if [ ! -x "$python" ]; then
  command=$(command -v stillhouse) || { echo "error: the stillhouse command is not on PATH. Install it." >&2; exit 1; }
  python="$(dirname "$(readlink -f "$command")")/python"
fi

# A queued experiment must import its own snapshot of the code, not the live checkout.
[ -d src/stillhouse ] && export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"

exec "$python" -P -m stillhouse.pipeline "$@"
