"""Every label-free method at one budget, each with its main hyperparameter tuned over three values on validation."""

import numpy as np

from benchmarks.fashion import DATA, FASHION, OUTPUTS, PARAMS, get_labels
from benchmarks.tables import format_difference, format_percent, print_table, score_test_predictions
from stillhouse.distillation import StudentTrainer
from stillhouse.evaluation.metrics import compute_accuracy, compute_kl_to_teacher
from stillhouse.pipeline.process_settings import reuse_freed_memory

STEPS, BATCH_SIZE, SEEDS = 750, 1024, range(3)
METHODS: dict[str, tuple[dict[str, object], str, tuple[float, ...]]] = {
    "KL": ({}, "temperature", (1.0, 2.0, 4.0)),
    "KL, standardised": ({"standardize": True}, "temperature", (0.25, 0.5, 1.0)),
    "DIST": ({"response_loss": "dist"}, "temperature", (1.0, 2.0, 4.0)),
    "KL + cosine": ({"feature_loss": "cosine"}, "alpha", (0.2, 0.5, 0.8)),
    "KL + FitNet": ({"feature_loss": "fitnet"}, "alpha", (0.2, 0.5, 0.8)),
    "KL + RKD": ({"feature_loss": "rkd"}, "alpha", (0.05, 0.2, 0.5)),
}


def main() -> None:
    rows: list[dict[str, object]] = []
    is_correct = {}
    for method, (changes, key, candidates) in METHODS.items():
        name = "distill_hybrid" if "feature_loss" in changes else "distill_kl"
        trainer = StudentTrainer(DATA, OUTPUTS, FASHION, name, PARAMS.compute)
        assert trainer.teacher_logits
        budget = {"steps": STEPS, "batch_size": BATCH_SIZE, "start": "fresh"}
        candidate_settings = {
            value: FASHION.students[name].model_copy(update=budget | changes | {key: value}) for value in candidates
        }
        candidate_logits = {
            value: trainer.train_student(settings, SEEDS[0]).logits for value, settings in candidate_settings.items()
        }
        best = max(candidates, key=lambda value: compute_accuracy(candidate_logits[value]["val"], get_labels("val")))
        seeds = [
            candidate_logits[best],
            *(trainer.train_student(candidate_settings[best], seed).logits for seed in SEEDS[1:]),
        ]
        is_correct[method] = score_test_predictions(seeds, DATA)
        kl_divergences = [compute_kl_to_teacher(logits["test"], trainer.teacher_logits["test"]) for logits in seeds]
        rows.append(
            {
                "method": method,
                "chosen": f"{key} {best}",
                "validation": format_percent([compute_accuracy(logits["val"], get_labels("val")) for logits in seeds]),
                "test": format_percent(is_correct[method]),
                "against KL": format_difference(is_correct[method], is_correct["KL"]) if rows else "",
                "KL to teacher": f"{np.mean(kl_divergences):.3f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    reuse_freed_memory()
    main()
