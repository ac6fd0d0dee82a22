"""The student architectures that `init` knows, with what differs between their recipes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ArchitectureSpec:
    """A pretrained network.

    Attributes:
        side_factor: It is about as accurate as MobileNetV3-Small with so many times its input side.
        frozen_layers: Its early and depthwise layers. Freezing them makes a step 40% shorter.
        batch_norm_layers: Frozen too for a small data set.
        middle_layers: Frozen too for a quick run, which makes a step a third shorter again.
        train_fraction: The side of the training crops, which show objects larger, as a fraction of the input's.
        learning_rate_factor: Relative to the recipes'.
    """

    architecture: str
    side_factor: float
    frozen_layers: tuple[str, ...] = ("conv_stem", "bn1", "blocks.0", "blocks.1", "*.conv_dw")
    batch_norm_layers: tuple[str, ...] = ("*.bn?",)
    middle_layers: tuple[str, ...] = ("blocks.2",)
    train_fraction: float = 0.72
    learning_rate_factor: float = 1.0

    def list_frozen_layers(self, includes_batch_norm: bool, includes_middle: bool) -> list[str]:
        layers = list(self.frozen_layers)
        if includes_middle:
            layers += self.middle_layers
        if includes_batch_norm:
            layers += self.batch_norm_layers
        return layers


MOBILENET_V3 = ArchitectureSpec("timm:mobilenetv3_small_100.lamb_in1k", side_factor=1)
# It has only ReLUs, so its int8 file is fully integer, and faster than its float one.
MOBILENET_V4 = ArchitectureSpec(
    "timm:mobilenetv4_conv_small.e2400_r224_in1k",
    side_factor=1.2,
    frozen_layers=("conv_stem", "bn1", "blocks.0", "blocks.1", "*.dw_*.conv"),
    batch_norm_layers=("*.bn", "*.bn1", "norm_head"),
    train_fraction=0.8,
    learning_rate_factor=0.5,
)
ARCHITECTURES = (
    ArchitectureSpec("timm:mobilenetv3_large_100.ra_in1k", side_factor=1.3),
    MOBILENET_V4,
    MOBILENET_V3,
    ArchitectureSpec("timm:mobilenetv3_small_050.lamb_in1k", side_factor=0.6),
)


def find_architecture(architecture: str) -> ArchitectureSpec | None:
    """The spec of `architecture` with any weights. Every MobileNetV3 has the same layer names."""
    family = architecture.partition(".")[0]
    exact = [spec for spec in ARCHITECTURES if spec.architecture.partition(".")[0] == family]
    return next(iter(exact), MOBILENET_V3 if family.startswith("timm:mobilenetv3") else None)
