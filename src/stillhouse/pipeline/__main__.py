"""The entry point `python -m stillhouse.pipeline STAGE [DATASET]`, which each project's run-stage.sh calls."""

import sys

from stillhouse.pipeline.launcher import main

main(*sys.argv[1:])
