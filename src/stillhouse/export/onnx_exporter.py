"""The ONNX format: a float file that is verified against PyTorch, and an int8 copy of it."""

from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse.export.exporter import ExportedArtifact, Exporter, ExportRequest, ExportResult

if TYPE_CHECKING:
    from stillhouse.inference.model import InferenceModel

FLOAT_ARTIFACT = ExportedArtifact("student.onnx", metric_prefix="", speed_name="student")
INT8_ARTIFACT = ExportedArtifact("student.int8.onnx", metric_prefix="int8_", speed_name="student_int8")
VERIFICATION_IMAGE_COUNT = 32
MAX_SAMPLE_VALUES = 2**28  # of each sample of prepared images: 218 colour images of 640×640 pixels


class OnnxExporter(Exporter):
    artifacts = (FLOAT_ARTIFACT, INT8_ARTIFACT)  # float comes first, since it is the model that was evaluated

    def write_artifacts(self, request: ExportRequest, directory: Path) -> dict[ExportedArtifact, ExportResult]:
        import numpy as np

        from stillhouse.data.arrays import take_sample
        from stillhouse.evaluation.model_selection import MIN_INT8_AGREEMENT
        from stillhouse.export.onnx_conversion import write_verified_onnx
        from stillhouse.export.quantization import MAX_IMAGES, MIN_IMAGES, write_int8
        from stillhouse.export.unfamiliarity import MAX_TRAINING_IMAGES, add_unfamiliarity_guard

        data = request.data
        float_path = directory / FLOAT_ARTIFACT.file_name
        verification_images = data.get_images("val")[:VERIFICATION_IMAGE_COUNT]
        write_verified_onnx(request.model, float_path, verification_images, request.settings, request.calibration)

        max_count = int(np.clip(MAX_SAMPLE_VALUES // np.prod(verification_images.shape[1:]), MIN_IMAGES, MAX_IMAGES))
        training_images = data.sample_training_images(min(max_count, MAX_TRAINING_IMAGES))
        unseen_images = np.concatenate([take_sample(data.get_images(name), max_count) for name in ("val", "held_out")])
        int8_path = directory / INT8_ARTIFACT.file_name
        quantization = write_int8(float_path, int8_path, training_images, unseen_images)
        for path in (float_path, int8_path):
            add_unfamiliarity_guard(path, training_images, unseen_images)
        int8_result = ExportResult(
            is_eligible=quantization.agreement >= MIN_INT8_AGREEMENT,
            details={"scheme": quantization.scheme, "float_agreement": quantization.agreement},
        )
        return {FLOAT_ARTIFACT: ExportResult(), INT8_ARTIFACT: int8_result}

    def open_artifact(self, path: Path, thread_count: int | None = None) -> InferenceModel:
        from stillhouse.inference.onnx_model import OnnxModel

        return OnnxModel(path, thread_count)
