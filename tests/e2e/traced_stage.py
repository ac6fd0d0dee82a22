"""Run one stage's script without the launcher, and print the package's files that it imported."""

import json
import sys
from pathlib import Path

from stillhouse.config import load_params
from stillhouse.layout import get_project_layout
from stillhouse.pipeline.stage_runner import load_script, resolve_stage

layout = get_project_layout()
resolved = resolve_stage(layout, load_params(layout.params_path), sys.argv[1], "shapes")
initial_modules = set(sys.modules)
load_script(resolved.node.script, resolved.node.modules)(resolved.stage)
new_modules = sys.modules.keys() - initial_modules
files = [Path(sys.modules[name].__file__) for name in new_modules if name.startswith("stillhouse.")]
print(json.dumps([str(file.relative_to(Path.cwd())) for file in files]))
