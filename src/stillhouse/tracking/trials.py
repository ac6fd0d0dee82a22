"""Log a hyperparameter search as one MLflow run, with a nested run for each trial."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from optuna.trial import FrozenTrial

from stillhouse.config import TrackingConfig
from stillhouse.files import hash_value
from stillhouse.layout import ProjectLayout
from stillhouse.tracking import get_publisher_lock
from stillhouse.tracking.publisher import Publisher, find_run
from stillhouse.tracking.run_tags import BEST_TRIAL_TAG, COLOR_TAG, PALETTE
from stillhouse.tracking.runs import log_values
from stillhouse.tracking.server_compatibility import extend_upload_timeout
from stillhouse.tracking.sync import is_offline, warn_on_failure


@dataclass(frozen=True)
class TrialPublisher:
    """Publishes the trials of the study `study_id`. A trial is complete if it has a score at `last_rung`."""

    layout: ProjectLayout
    settings: TrackingConfig
    dataset: str
    stage: str
    study_id: str
    last_rung: int

    def publish_trials(
        self, trials: Iterable[FrozenTrial], best_trial: FrozenTrial | None, plot: Path | None = None
    ) -> None:
        """Log the `trials` that MLflow lacks, and give the parent run the study's `best_trial` and the file `plot`.

        After a failure, the next search logs them.
        """
        if not is_offline(self.layout):
            with warn_on_failure(self.layout, retry_command="stillhouse tune"), get_publisher_lock(self.layout):
                self._log_trials(trials, best_trial, plot)

    def _log_trials(self, trials: Iterable[FrozenTrial], best_trial: FrozenTrial | None, plot: Path | None) -> None:
        publisher = Publisher(self.layout, self.settings)
        client = publisher.client
        now_ms = int(time.time() * 1000)
        experiment_id = publisher.get_experiment_id(self.dataset)
        publisher.remove_unfinished_runs(experiment_id)

        def create_run(name: str, result_id: str, tags: dict[str, str]) -> str:
            tags = tags | {"result": result_id, "publisher": publisher.id}
            return client.create_run(experiment_id, now_ms, tags, name).info.run_id

        if parent_run := find_run(client, experiment_id, self.study_id):
            parent_id = parent_run.info.run_id
        else:
            parent_id = create_run(f"tune_{self.stage}", self.study_id, {})
        client.set_terminated(parent_id)

        for trial in trials:
            scores = trial.intermediate_values
            result_id = hash_value([self.study_id, trial.number, str(trial.datetime_start)])
            if find_run(client, experiment_id, result_id):
                continue
            tags = {
                "mlflow.parentRunId": parent_id,
                "state": "complete" if self.last_rung in scores else "pruned",
                COLOR_TAG: PALETTE[trial.number % len(PALETTE)],
            }
            run_id = create_run(self.format_trial_name(trial), result_id, tags)
            history = [{"step": rung, "val_score": score} for rung, score in sorted(scores.items())]
            duration_ms = int(1000 * trial.duration.total_seconds()) if trial.duration else 0
            log_values(client, run_id, trial.params, history, {}, (now_ms - duration_ms, now_ms))
            client.set_terminated(run_id)

        if best_trial:
            client.log_metric(parent_id, "best_val_score", best_trial.intermediate_values[self.last_rung])
            client.set_tag(parent_id, BEST_TRIAL_TAG, self.format_trial_name(best_trial))
        if plot:
            with extend_upload_timeout([plot]):
                client.log_artifact(parent_id, str(plot))

    def format_trial_name(self, trial: FrozenTrial) -> str:
        """The name has the trial's last score, since the chart view lists only names."""
        scores = trial.intermediate_values
        if not scores:
            return f"trial {trial.number}: diverged"
        return f"trial {trial.number}: {scores[max(scores)]:.1%}" + ("" if self.last_rung in scores else ", pruned")
