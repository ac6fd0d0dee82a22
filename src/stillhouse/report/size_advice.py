"""Say when the trials of the `small_objects` stage show that the shipped model misses small details."""

import math

from stillhouse.report.findings import Findings


def format_size_advice(findings: Findings) -> str | None:
    """A sentence with the expected gain and the option that gives it, or None if the trials promise no gain."""
    trials = findings.size_trials
    if not len(trials):
        return None
    better_trials = trials.dropna(subset="gain")
    if len(better_trials):
        best = better_trials.loc[better_trials["gain"].idxmax()]
        side = round(math.sqrt(best["height"] * best["width"]))
        limit_note = ", and raise the limits under `export`" if findings.export["limits"] else ""
        return (
            f"More pixels should gain about {100 * best['gain']:.0f} points, as they did for a frozen network on the "
            f"labelled images. Give `stillhouse init` the option `--size {side}`{limit_note}."
        )

    ships_patch_network = findings.settings.get_model_config(findings.export["source"]).patch_layer
    if findings.teacher_kind == "patch" and not ships_patch_network:
        whole_score, patch_score = trials["score"][:2]
        return (
            f"The labels depend on small regions: pooling by patch gained {100 * (patch_score - whole_score):.0f} "
            "points for a frozen network on the labelled images. To ship the patch network, give `stillhouse init` no "
            "`--student`, and a higher `--max-ms` or `--max-mb`."
        )
    return None
