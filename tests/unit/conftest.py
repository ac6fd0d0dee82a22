import pytest

from stillhouse.config import ComputeConfig, ShapesConfig
from stillhouse.data.prepared import PreparedDataset
from stillhouse.data.sources import shapes
from stillhouse.training.device import DeviceContext


@pytest.fixture
def runtime():
    return DeviceContext(ComputeConfig(device="cpu", precision="fp32"))


@pytest.fixture
def data(working_directory):
    """The synthetic shapes data set: 3 classes, and images of shape (1, 16, 16)."""
    dataset = PreparedDataset(working_directory / "prepared")
    shapes.prepare_dataset(ShapesConfig(source="shapes", test=60), dataset, working_directory)
    return dataset
