import gzip
from pathlib import Path

import numpy as np
import pytest

from stillhouse.data.sources import fashion_mnist, shapes
from stillhouse.errors import UserError


def test_shapes_follow_the_tutorial(data):
    images, labels = shapes.draw_images(90, 0, np.random.default_rng(0))
    assert [set(images[labels == label].sum((1, 2, 3))) for label in range(3)] == [{48}, {64}, {64}]
    assert list(np.bincount(data.get_labels("labeled"))) == [20, 20, 20]
    assert np.array_equal(data.get_images("unlabeled"), data.get_images("labeled"))
    assert data.get_labels("unlabeled") is None
    assert data.classes == ["bar", "ring", "square"]


def test_fashion_is_checked_by_content(working_directory):
    (path := working_directory / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(10008)))
    with pytest.raises(UserError, match="damaged"):
        fashion_mnist.read_idx_file(path)


def test_a_failed_fashion_download_names_the_remedy(working_directory, monkeypatch):
    monkeypatch.setattr(fashion_mnist, "SYSTEM_DIRECTORY", working_directory / "none")
    monkeypatch.setattr("torchvision.datasets.FashionMNIST.mirrors", [(working_directory / "none").as_uri() + "/"])
    with pytest.raises(UserError, match="dataset-fashion-mnist"):
        fashion_mnist.locate_files(working_directory)


def test_downloaded_fashion_archives_move_to_the_target_directory(working_directory, monkeypatch):
    def write_archive(dataset, root, download):
        dataset.root = root
        raw_directory = Path(dataset.raw_folder)
        raw_directory.mkdir(parents=True)
        (raw_directory / "archive.gz").touch()

    monkeypatch.setattr("torchvision.datasets.FashionMNIST.__init__", write_archive)
    directory = fashion_mnist.download_files(working_directory / "raw")
    assert [path.name for path in directory.iterdir()] == ["archive.gz"]
