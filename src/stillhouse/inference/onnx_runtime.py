"""The only import of ONNX Runtime. Other modules import it from here, so that it writes no telemetry files."""

import os
from pathlib import Path

from stillhouse.environment import override_environment_variable

__all__ = ["create_session", "onnxruntime"]


# The library reads this once, as it loads. Without it, a device id and an event database appear under ~/.cache.
with override_environment_variable("ORT_DISABLE_TELEMETRY", "1"):
    import onnxruntime

onnxruntime.disable_telemetry_events()  # the switch for Windows' event tracing


def create_session(model: Path | bytes, thread_count: int | None = None) -> onnxruntime.InferenceSession:
    """A CPU session for a file or a serialized model. `thread_count` defaults to the cores this process may use."""
    options = onnxruntime.SessionOptions()
    # With 0, ONNX Runtime pins a thread to every physical core, whatever the process's affinity.
    options.intra_op_num_threads = thread_count or os.process_cpu_count() or 1
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
