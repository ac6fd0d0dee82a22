"""The `fashion_mnist` source, collected and labelled by Zalando Research (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
import hashlib
import socket
import tempfile
import zlib
from pathlib import Path

import numpy as np

from stillhouse.config import FashionMnistConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.data.sources.base import FileInventory
from stillhouse.data.splitting import split_stratified
from stillhouse.errors import UserError

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
# Of the uncompressed files: Debian's archives differ from Zalando's, with the same content.
SHA256_BY_FILE_NAME = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
PROJECT_DIRECTORY = "data/raw/fashion-mnist"
SYSTEM_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
DOWNLOAD_TIMEOUT_SECONDS = 30


def list_classes(settings: FashionMnistConfig, root: Path, is_multilabel: bool = False) -> list[str]:
    return CLASSES


def count_images(settings: FashionMnistConfig, root: Path, is_multilabel: bool = False) -> dict[str, int]:
    return {"labeled": settings.labeled, "unlabeled": settings.unlabeled, "val": settings.val, "test": 10_000}


def prepare_dataset(
    settings: FashionMnistConfig, data: PreparedDataset, root: Path, is_multilabel: bool = False
) -> FileInventory:
    images, labels, test_images, test_labels = map(read_idx_file, locate_files(root))
    val_rows, labeled_rows, unlabeled_rows = split_stratified(
        labels, [settings.val, settings.labeled, settings.unlabeled], settings.seed
    )
    data.write_subset("labeled", images[labeled_rows], labels[labeled_rows])
    data.write_subset("unlabeled", images[unlabeled_rows])
    data.write_subset("val", images[val_rows], labels[val_rows])
    data.write_subset("test", test_images, test_labels)
    data.write_subset("held_out", images[:0])
    data.write_added_rows({})
    data.write_classes(CLASSES)
    return FileInventory()


def locate_files(root: Path) -> list[Path]:
    project_directory = root / PROJECT_DIRECTORY
    paths = list_idx_files(project_directory) or list_idx_files(SYSTEM_DIRECTORY)
    return paths or list_idx_files(download_files(project_directory))


def list_idx_files(directory: Path) -> list[Path]:
    """Return the four IDX files, compressed or not, or an empty list if any is missing."""
    paths = []
    for name in SHA256_BY_FILE_NAME:
        existing = [path for path in (directory / name, directory / f"{name}.gz") if path.exists()]
        if not existing:
            return []
        paths.append(existing[0])
    return paths


def download_files(directory: Path) -> Path:
    from torchvision.datasets import FashionMNIST

    directory.mkdir(parents=True, exist_ok=True)
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        try:
            raw_directory = Path(FashionMNIST(temporary_directory, download=True).raw_folder)
        except RuntimeError, TimeoutError:
            raise UserError(
                "Fashion-MNIST is not on this machine and its download failed. Install Debian's package "
                f"dataset-fashion-mnist, or put the four .gz files of zalandoresearch/fashion-mnist in {directory}."
            ) from None
        for archive in raw_directory.glob("*.gz"):
            archive.replace(directory / archive.name)
    return directory


def read_idx_file(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except gzip.BadGzipFile, EOFError, zlib.error:
        content = b""
    if hashlib.sha256(content).hexdigest() != SHA256_BY_FILE_NAME[path.stem]:
        raise UserError(f"{path} is damaged: its SHA-256 is not Fashion-MNIST's. Delete its directory and run again.")
    if "labels" in path.name:
        return np.frombuffer(content, np.uint8, offset=8)
    return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 1, 28, 28)
