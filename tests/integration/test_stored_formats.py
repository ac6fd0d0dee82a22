"""Photo models as each format's release stored them. Each directory has the answers that its release gave."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stillhouse

STORED = Path(__file__).parents[1] / "stored/photo_models"
MODEL_FILES = [
    path.with_name(name) for path in sorted(STORED.glob("*/*/expected.json")) for name in json.loads(path.read_text())
]


def test_the_current_format_has_samples():
    from stillhouse.files import FORMAT_VERSION

    assert any(f"format{FORMAT_VERSION}" in path.parts for path in MODEL_FILES)


@pytest.mark.parametrize("path", MODEL_FILES, ids=lambda path: str(path.relative_to(STORED)))
def test_a_stored_model_gives_the_same_answers(path):
    expected = pd.DataFrame(json.loads(path.with_name("expected.json").read_text())[path.name])
    predictions = stillhouse.load(path).predict(STORED / "images", top=3).drop(columns="path")
    pd.testing.assert_frame_equal(predictions, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("directory", sorted(STORED.glob("*/logged_teacher")), ids=lambda path: path.parent.name)
def test_a_logged_model_gives_the_same_logits(directory):
    import mlflow

    expected = np.load(directory / "expected.npz")
    logits = mlflow.pyfunc.load_model(str(directory)).predict(expected["images"])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
