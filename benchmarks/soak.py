"""Kill and edit a running pipeline at random, and compare every final result with a clean run's."""

import argparse
import contextlib
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from tests.sandbox import Sandbox

STEPS = {f"{stage}.steps": 1000 for stage in ("supervised_student", "distill_kl", "distill_hybrid")}
RESUMABLE_SETTINGS = STEPS | {"teacher.epochs": 1500, "score.views": 1000}
VARIANTS = [
    {"distill_kl.temperature": 3.0, "distill_hybrid.alpha": 0.5, "teacher.learning_rate": 0.01},
    {"distill_kl.temperature": 2.0, "distill_hybrid.alpha": 0.7, "teacher.learning_rate": 0.01},
    {"distill_kl.temperature": 2.0, "distill_hybrid.alpha": 0.5, "teacher.learning_rate": 0.02},
]
LOSS_PATH = "src/stillhouse/losses/responses/kl.py"
ACTIONS = ("SIGINT", "SIGTERM", "SIGKILL", "SIGKILL to DVC alone", "edit params", "edit code")
ACTIONS_PER_ROUND = 10


class SoakTest:
    def __init__(self, temporary_directory: Path, seed: int) -> None:
        self.rng, self.counts = random.Random(seed), Counter[str]()
        self.pristine = Sandbox(temporary_directory / "pristine").create("shapes")
        self.pristine.set(RESUMABLE_SETTINGS)
        self.loss = (self.pristine.root / LOSS_PATH).read_text()
        self.clean: dict[int, dict[str, str]] = {}

    def apply_variant(self, project: Sandbox, variant: int, code_only: bool = False) -> None:
        """Variant 1 also has a loss with other results, so that a stale result would show."""
        (project.root / LOSS_PATH).write_text(self.loss.replace("**2", "**3") if variant == 1 else self.loss)
        if not code_only:
            project.set(VARIANTS[variant])

    def get_clean_results(self, variant: int) -> dict[str, str]:
        if variant not in self.clean:
            project = self.pristine.copy_to(self.pristine.root.with_name(f"clean{variant}"))
            self.apply_variant(project, variant)
            project.run("dvc repro")
            self.clean[variant] = project.results()
        return self.clean[variant]

    def record_outcome(self, project: Sandbox, output: str, failed: bool) -> None:
        self.counts["resumed from a checkpoint"] += output.count("resuming at")
        self.counts["stopped by an edit"] += "changed while it ran" in output
        if failed and "changed while it ran" not in output:
            if not project.run("stillhouse repair"):
                raise AssertionError(output)
            self.counts["needed `stillhouse repair`"] += 1

    def disturb_run(self, project: Sandbox) -> bool:
        """False if the pipeline ended before the random timeout."""
        process = project.start("dvc repro", STILLHOUSE_CHECKPOINT_SECONDS="0.1")
        try:
            self.record_outcome(
                project, process.communicate(timeout=self.rng.uniform(0.3, 9))[0], process.returncode != 0
            )
            if process.returncode == 0:  # all is built, so leave the next run something to do
                for directory in (".dvc/cache", "outputs"):
                    shutil.rmtree(project.root / directory)
            return False
        except subprocess.TimeoutExpired:
            action = self.rng.choice(ACTIONS)
        self.counts[action] += 1
        if action.startswith("edit"):
            self.apply_variant(project, self.rng.randrange(len(VARIANTS)), code_only=action == "edit code")
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=5)  # time for the running stage to end
        with contextlib.suppress(ProcessLookupError):
            if action.endswith("alone"):
                process.kill()
            else:
                os.killpg(process.pid, getattr(signal, action, signal.SIGINT))
        self.record_outcome(project, process.communicate()[0], failed=False)
        return True

    def run_round(self, index: int) -> None:
        project = self.pristine.copy_to(self.pristine.root.with_name(f"round{index}"))
        for _ in range(ACTIONS_PER_ROUND):
            while not self.disturb_run(project):
                pass
        self.apply_variant(project, variant := self.rng.randrange(len(VARIANTS)))
        self.counts["needed `stillhouse repair`"] += bool(project.run("stillhouse repair"))
        self.record_outcome(project, project.run("dvc repro"), failed=False)

        with contextlib.closing(sqlite3.connect(project.root / "mlflow.db")) as database:
            running, current = (
                database.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]
                for rows in ("runs WHERE status = 'RUNNING'", "tags WHERE key = 'current' AND value = 'true'")
            )
        if project.results() != self.get_clean_results(variant) or (running, current) != (0, 9):
            raise AssertionError(f"{project.root} differs from a clean run; {running} running, {current} current")
        self.counts["final results identical to a clean run's"] += 1
        shutil.rmtree(project.root)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help=f"of {ACTIONS_PER_ROUND} kills and edits each")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    soak = SoakTest(directory := Path(tempfile.mkdtemp(prefix="soak")), options.seed)
    for index in range(options.rounds):
        soak.run_round(index)
        print(f"after round {index + 1}: {dict(sorted(soak.counts.items()))}", flush=True)
    shutil.rmtree(directory)  # kept after a failure, for debugging
