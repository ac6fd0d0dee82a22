"""Hyperparameter search for one student: Optuna's TPE sampler with successive halving, scored on validation data."""

import contextlib
import dataclasses
import logging
import multiprocessing
from dataclasses import dataclass
from pathlib import Path

import optuna
import torch
from filelock import FileLock
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter
from optuna.distributions import FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from stillhouse.config import ProjectConfig, StudentConfig, TrackingConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.distillation import StudentTrainer
from stillhouse.errors import UserError, exit_on_user_error
from stillhouse.evaluation.metrics import compute_balanced_accuracy
from stillhouse.files import hash_value
from stillhouse.layout import get_project_layout
from stillhouse.pipeline.fingerprints import get_declared_settings
from stillhouse.pipeline.process_settings import exit_with_parent, reuse_freed_memory
from stillhouse.pipeline.stage_context import StageContext
from stillhouse.pipeline.stage_runner import resolve_stage
from stillhouse.project import Project
from stillhouse.tracking.trials import TrialPublisher
from stillhouse.training.trainer import DivergenceError

logger = logging.getLogger(__name__)

# Budgets in sixteenths of the student's `steps`. Each rung trains a complete learning-rate schedule, because a score
# taken midway through a schedule is biased against high learning rates.
RUNGS = (1, 4, 16)
FIRST_RUNG, LAST_RUNG = RUNGS[0], RUNGS[-1]
FINISHED_STATES = (TrialState.COMPLETE, TrialState.PRUNED)


def tune_student(project: Project, dataset: str, name: str, trial_count: int, worker_count: int, apply: bool) -> None:
    """Run or resume a search, publish its trials to MLflow, and print the best hyperparameters.

    Args:
        name: the student's stage name.
        trial_count: the total, including the trials of earlier calls.
        worker_count: the number of processes that run trials.
        apply: whether to write the best hyperparameters to params.yaml.
    """
    settings = project.params.get_dataset(dataset)
    if name not in settings.students:
        raise UserError(f"--stage must be one of {', '.join(settings.students)}; got {name!r}.")
    student = settings.students[name]
    upstream_stages = [
        "score" if student.uses_teacher or student.reads_score_decisions else "prepare",
        settings.get_start_student(student),
    ]
    project.run(*(f"{stage}@{dataset}" for stage in upstream_stages if stage))

    reuse_freed_memory()
    search = create_search(project.params, dataset, name)
    study = run_search(search, trial_count, worker_count)
    best_trial = find_best_trial(study)
    if not best_trial:
        raise UserError(f"none of the {len(study.trials)} trials reached the full budget. Raise --trials.")
    plot_path = search.stage.dataset_directory / "tune" / f"{name}.png"
    save_importance_plot(study, best_trial, plot_path)
    # Publish every trial again, since a killed process or a tracking outage may have omitted some.
    search.tracking_log.publish_trials(study.get_trials(states=FINISHED_STATES), best_trial, plot_path)

    best_score = best_trial.intermediate_values[LAST_RUNG]
    best_values = round_values(best_trial.params)
    section = f"datasets.{dataset}.{name}"
    logger.info(f"\nBest on validation: {best_score:.2%}, in trial {best_trial.number}. What mattered: {plot_path}")
    logger.info(f"In params.yaml, under {section}:")
    for key, value in best_values.items():
        logger.info(f"      {key}: {value} # was {getattr(student, key)}")
    if apply:
        project.set({f"{section}.{key}": value for key, value in best_values.items()})
    logger.info("Written. Next: dvc repro" if apply else "Add --apply to write these.")
    logger.info("For a fair report, give the students that it is compared with as many trials.")


def create_search(params: ProjectConfig, dataset: str, name: str) -> Search:
    """The study is keyed by everything except the searched settings, so that its trials are comparable."""
    layout = get_project_layout()
    resolved = resolve_stage(layout, params, name, dataset)
    settings = params.get_dataset(dataset)
    space = build_search_space(settings.students[name], settings.get_model_config(name).pretrained)
    fixed_settings = get_declared_settings(params, dataset, resolved.node)
    fixed_settings[name] = {key: value for key, value in fixed_settings[name].items() if key not in space}
    study_key = hash_value([resolved.fingerprint | {"settings": fixed_settings}, resolved.inputs])
    return Search(resolved.stage, space, layout.state_directory / "tuning" / f"{study_key}.db", params.tracking)


def build_search_space(student: StudentConfig, pretrained: bool) -> dict[str, FloatDistribution]:
    """The hyperparameters of the student's active loss terms and of its optimizer."""
    space = {}
    if student.loss.responses:
        space["temperature"] = FloatDistribution(0.5, 10, log=True)
    # With a labels term, no value of `alpha` reproduces the loss weights of a student whose `alpha` is unset.
    if student.loss.responses and student.loss.features and (student.alpha or not student.loss.labels):
        space["alpha"] = FloatDistribution(0.02, 0.98)
    if student.loss.labels:
        space["label_smoothing"] = FloatDistribution(0, 0.3)
    learning_rate_range = (3e-5, 0.01) if pretrained else (3e-4, 0.1)
    space["learning_rate"] = FloatDistribution(*learning_rate_range, log=True)
    space["weight_decay"] = FloatDistribution(3e-3, 1, log=True)
    return space


def run_search(search: Search, trial_count: int, worker_count: int) -> optuna.Study:
    """Create or resume the study, and run it until `trial_count` trials have finished."""
    with FileLock(search.database_path.with_suffix(".lock")):
        if not search.database_path.exists():
            create_database(search)
        study = search.open_study()
        for interrupted_trial in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(interrupted_trial.number, state=TrialState.FAIL)
            study.enqueue_trial(interrupted_trial.params)

        finished_count = len(study.get_trials(states=FINISHED_STATES))
        if finished_count:
            logger.info(f"Resuming after {finished_count} trials.")
        remaining_count = max(0, trial_count - finished_count)
        worker_count = min(worker_count, remaining_count)
        if worker_count == 1:
            search.run_trials(remaining_count, worker_index=0)
        elif worker_count > 1:
            distribute_trials(search, remaining_count, worker_count)
    return study


def create_database(search: Search) -> None:
    """Create the study, with the student's current settings, clipped to the search space, as its first trial."""
    current_values = search.student.model_dump()
    current_values["alpha"] = current_values["alpha"] or 0.5  # 0.5 keeps the ratio of the weights under `loss`
    first_trial = {
        key: min(max(current_values[key], distribution.low), distribution.high)
        for key, distribution in search.space.items()
    }
    # Renamed into place, since a killed process would leave a partial schema.
    partial_path = search.database_path.with_suffix(".partial")
    partial_path.unlink(missing_ok=True)
    dataclasses.replace(search, database_path=partial_path).open_study().enqueue_trial(first_trial)
    partial_path.replace(search.database_path)


def distribute_trials(search: Search, trial_count: int, worker_count: int) -> None:
    context = multiprocessing.get_context("spawn")
    processes = []
    for worker_index in range(worker_count):
        worker_trial_count = len(range(worker_index, trial_count, worker_count))
        process = context.Process(target=run_worker, args=(search, worker_trial_count, worker_index, worker_count))
        process.start()
        processes.append(process)
    for process in processes:
        process.join()
    for worker_index, process in enumerate(processes):
        if process.exitcode:
            raise UserError(
                f"worker {worker_index} exited with code {process.exitcode}. Run the same command again to resume."
            )


def run_worker(search: Search, trial_count: int, worker_index: int, worker_count: int) -> None:
    exit_with_parent()
    reuse_freed_memory()
    torch.set_num_threads(max(1, torch.get_num_threads() // worker_count))
    with exit_on_user_error():
        search.run_trials(trial_count, worker_index)


@dataclass(frozen=True)
class Search:
    """A student's search space and study database. It is pickled for the worker processes."""

    stage: StageContext
    space: dict[str, FloatDistribution]
    database_path: Path
    tracking: TrackingConfig

    @property
    def student(self) -> StudentConfig:
        return self.stage.settings.students[self.stage.name]

    @property
    def tracking_log(self) -> TrialPublisher:
        stage = self.stage
        return TrialPublisher(
            stage.layout, self.tracking, stage.dataset, stage.name, self.database_path.stem, LAST_RUNG
        )

    def open_study(self, worker_index: int = 0) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        storage = optuna.storages.RDBStorage(f"sqlite:///{self.database_path}")
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=4)
        study = optuna.create_study(
            storage=storage, pruner=pruner, study_name="tune", direction="maximize", load_if_exists=True
        )
        # Reusing a seed in a resumed study would propose the same trials again.
        study.sampler = optuna.samplers.TPESampler(seed=1000 * len(study.trials) + worker_index, n_startup_trials=8)
        return study

    def run_trials(self, trial_count: int, worker_index: int) -> None:
        """Run `trial_count` trials in this process."""
        stage = self.stage
        study = self.open_study(worker_index)
        data = PreparedDataset(stage.prepared_directory)
        trainer = StudentTrainer(
            data, stage.dataset_directory, stage.settings, stage.name, stage.compute, title="trial"
        )
        for _ in range(trial_count):
            trial = study.ask({**self.space})
            scores = self.run_rungs(trial, trainer)
            # The sampler gets the first rung's score, which all trials have. By default it would rank any completed
            # trial, such as a poor first one, above every pruned trial.
            state = TrialState.COMPLETE if scores else TrialState.PRUNED
            finished_trial = study.tell(trial, scores.get(FIRST_RUNG), state)
            self.tracking_log.publish_trials([finished_trial], find_best_trial(study))
            values = ", ".join(f"{name} {value:.3g}" for name, value in trial.params.items())
            outcome = f"validation {scores[LAST_RUNG]:.2%}" if LAST_RUNG in scores else "pruned"
            logger.info(f"trial {trial.number}: {values}: {outcome}")

    def run_rungs(self, trial: optuna.Trial, trainer: StudentTrainer) -> dict[int, float]:
        """Return the validation score of each rung that `trial` finished before it was pruned or diverged."""
        is_imbalanced = trainer.data.is_imbalanced("labeled", "val")
        compute_score = compute_balanced_accuracy if is_imbalanced else trainer.task.compute_score
        assert trainer.val_targets is not None
        scores = {}
        with contextlib.suppress(DivergenceError):
            for rung in RUNGS:
                budgets = self.student.model_dump(include={"steps", "patch_steps"}, exclude_none=True)
                steps = {key: max(1, budget * rung // LAST_RUNG) for key, budget in budgets.items()}
                settings = self.student.model_copy(update=round_values(trial.params) | steps)
                result = trainer.train_student(settings, self.stage.settings.seed)
                scores[rung] = compute_score(result.logits["val"], trainer.val_targets)
                trial.report(scores[rung], rung)
                if trial.should_prune():
                    break
        return scores


def round_values(values: dict[str, float]) -> dict[str, float]:
    """Round to three significant digits, so that a trial uses exactly the values that go into params.yaml."""
    return {name: float(f"{value:.3g}") for name, value in values.items()}


def find_best_trial(study: optuna.Study) -> FrozenTrial | None:
    """The finished trial with the highest score at the full budget, if any has reached it."""
    trials = [trial for trial in study.get_trials(states=FINISHED_STATES) if LAST_RUNG in trial.intermediate_values]
    return max(trials, key=lambda trial: trial.intermediate_values[LAST_RUNG], default=None)


def save_importance_plot(study: optuna.Study, best_trial: FrozenTrial, path: Path) -> None:
    """Plot the score against each hyperparameter. The score is the first rung's, since every trial runs that rung."""
    trials = [trial for trial in study.trials if FIRST_RUNG in trial.intermediate_values]
    scores = [trial.intermediate_values[FIRST_RUNG] for trial in trials]
    if len(trials) > 1:
        importances = optuna.importance.get_param_importances(study)  # in descending order
    else:  # Optuna needs two trials to estimate them
        importances = dict.fromkeys(best_trial.params, 0.0)

    figure = Figure((3.2 * len(best_trial.params), 3.6), layout="constrained")
    panels = figure.subplots(1, len(importances), sharey=True)
    for axes, (name, importance) in zip(panels, importances.items(), strict=True):
        axes.scatter([trial.params[name] for trial in trials], scores, s=16, color="#0072b2")
        best_line = axes.axvline(best_trial.params[name], color="#009e73")
        is_logarithmic = getattr(best_trial.distributions[name], "log", False)
        axes.set(xlabel=name, xscale="log" if is_logarithmic else "linear")
        axes.set_title(f"importance {importance:.0%}", fontsize=10)
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.axes[0].set_ylabel(f"validation score at 1/{LAST_RUNG} of the budget")
    figure.legend([best_line], ["best at the full budget"], frameon=False, loc="outside lower center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
