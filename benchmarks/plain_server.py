"""The server that a user would write without Stillhouse: FastAPI, Pillow and ONNX Runtime with their defaults.

It runs on the same uvicorn, HTTP parser and socket options as `stillhouse serve`, and also has no access log.
The route /tuned departs from the defaults: it runs each image on one thread, so that no idle thread spins.
"""

import io
import json
import sys
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

from stillhouse.inference.onnx_runtime import create_session, onnxruntime
from stillhouse.serving.server import create_listener

session = onnxruntime.InferenceSession(sys.argv[1])
single_thread_session = create_session(Path(sys.argv[1]), thread_count=1)
metadata = session.get_modelmeta().custom_metadata_map
classes = json.loads(metadata["classes"])
channel_count, height, width = json.loads(metadata["input_shape"])
app = FastAPI()


def classify_image(session: onnxruntime.InferenceSession, content: bytes) -> dict[str, object]:
    image = Image.open(io.BytesIO(content)).convert("RGB" if channel_count == 3 else "L")
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)
    [[logits]] = session.run(None, {"images": pixels[None].astype(np.float32) / 255})
    weights = np.exp(logits - logits.max())
    return {"label": classes[logits.argmax()], "confidence": float(weights.max() / weights.sum())}


@app.post("/async")
async def predict_in_event_loop(request: Request) -> dict[str, object]:
    return classify_image(session, await request.body())


@app.post("/threaded")
async def predict_in_thread_pool(request: Request) -> dict[str, object]:
    """As FastAPI runs a handler that is declared with a plain `def`."""
    return await run_in_threadpool(classify_image, session, await request.body())


@app.post("/tuned")
async def predict_on_one_thread(request: Request) -> dict[str, object]:
    return await run_in_threadpool(classify_image, single_thread_session, await request.body())


if __name__ == "__main__":
    listener = create_listener("127.0.0.1", 0)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])
