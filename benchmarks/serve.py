"""`stillhouse serve` on loopback: its agreement with `predict`, its throughput beside a plain server, and a soak.

The small JPEGs are the given files. The phone-sized ones are those files enlarged, as in `benchmarks.predict`.
The clients run on the same cores as the servers. The exit status fails on a wrong response.
"""

import argparse
import asyncio
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import cycle, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import stillhouse
from benchmarks.predict import write_jpegs
from benchmarks.tables import print_table
from stillhouse.inference.image_files import walk_images
from stillhouse.serving.limits import Limits
from tests.servers import STILLHOUSE, RunningServer, create_damaged_uploads, encode_image, run_server

SMALL_IMAGE_COUNT = 280
PHONE_IMAGE_COUNT = 20
REPEATS = 3
SOAK_ROUND_COUNT = 6
MAX_CONFIDENCE_DIFFERENCE = 1e-4  # the batch size changes the order of float operations


def post_images(port: int, path: str, bodies: Iterable[bytes], client_count: int) -> list[tuple[bytes, int, Any]]:
    """Return each body with its response's status and JSON. An HTTP library would use more CPU than the server."""
    remaining_bodies = iter(bodies)
    responses = []

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in remaining_bodies:
            headers = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.writelines(filter(None, [headers.encode(), body]))
            await writer.drain()
            head = await reader.readuntil(b"\r\n\r\n")
            [length] = re.findall(rb"content-length: (\d+)", head)
            responses.append((body, int(head.split()[1]), json.loads(await reader.readexactly(int(length)))))
        writer.close()

    async def run_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(client_count)))

    asyncio.run(run_clients())
    return responses


def cycle_for_duration(bodies: list[bytes], seconds: float) -> Iterator[bytes]:
    deadline = time.perf_counter() + seconds
    return takewhile(lambda _: time.perf_counter() < deadline, cycle(bodies))


def measure_throughput(
    server: RunningServer, path: str, bodies: list[bytes], client_count: int, seconds: float
) -> tuple[float, float]:
    """Images per second, and the server's CPU milliseconds for each."""
    process = psutil.Process(server.process.pid)
    start_cpu_seconds = sum(process.cpu_times()[:2])
    start_time = time.perf_counter()
    responses = post_images(server.port, path, cycle_for_duration(bodies, seconds), client_count)
    elapsed_seconds = time.perf_counter() - start_time
    assert {status for _, status, _ in responses} == {200}
    cpu_seconds = sum(process.cpu_times()[:2]) - start_cpu_seconds
    return len(responses) / elapsed_seconds, 1000 * cpu_seconds / len(responses)


def compare_throughput(
    model: Path, server: RunningServer, workloads: dict[str, list[bytes]], client_count: int, seconds: float
) -> None:
    rows: list[dict[str, object]] = []
    with run_server(sys.executable, "-m", "benchmarks.plain_server", model) as plain_server:
        routes = {
            "plain, in the event loop": (plain_server, "/async"),
            "plain, in the thread pool": (plain_server, "/threaded"),
            "tuned: the same, with one thread for each image": (plain_server, "/tuned"),
            "stillhouse serve": (server, "/predict"),
        }
        for workload, bodies in workloads.items():
            runs = [
                {name: measure_throughput(*route, bodies, client_count, seconds) for name, route in routes.items()}
                for _ in range(REPEATS)
            ]
            medians = {name: np.median([run[name] for run in runs], axis=0) for name in routes}
            plain_rate = max(rate for name, (rate, _) in medians.items() if name.startswith("plain"))
            rows += [
                {
                    "JPEGs": f"{workload}, {np.mean([len(body) for body in bodies]) / 1e3:,.0f} kB",
                    "server": name,
                    "images per second": f"{rate:.1f}",
                    "CPU ms per image": f"{cpu_milliseconds:.1f}",
                    "times the faster plain one": f"{rate / plain_rate:.2f}",
                }
                for name, (rate, cpu_milliseconds) in medians.items()
            ]
    print(f"{client_count} clients on {os.process_cpu_count()} cores; the median of {REPEATS} alternating runs\n")
    print_table(rows)


def check_agreement(server: RunningServer, expected: dict[bytes, Any], client_count: int) -> None:
    responses = post_images(server.port, "/predict", expected, client_count)
    same_count = sum(content["label"] == expected[body].label for body, _, content in responses)
    difference = max(abs(content["confidence"] - expected[body].confidence) for body, _, content in responses)
    print(f"{same_count} of {len(expected)} labels equal `predict`'s; confidences differ by up to {difference:.1g}\n")
    assert same_count == len(expected)
    assert difference < MAX_CONFIDENCE_DIFFERENCE


def run_soak(server: RunningServer, expected: dict[bytes, Any], client_count: int, seconds: float) -> None:
    """Send a mix of which about a third is damaged or oversized, and record the server's memory after each round."""
    bad_statuses = dict.fromkeys(create_damaged_uploads(max(expected, key=len)).values(), 400)
    bad_statuses[bytes(Limits().max_bytes + 1)] = 413
    bad_statuses[encode_image(Image.new("1", (12_000, 12_000)), "PNG")] = 413
    bodies = [*expected, *list(bad_statuses) * (len(expected) // (2 * len(bad_statuses)))]
    generator = np.random.default_rng(0)
    rows: list[dict[str, object]] = []
    for round_number in range(1, SOAK_ROUND_COUNT + 1):
        shuffled = [bodies[index] for index in generator.permutation(len(bodies))]
        responses = post_images(server.port, "/predict", cycle_for_duration(shuffled, seconds), client_count)
        for body, status, content in responses:
            assert status == bad_statuses.get(body, 200), content
            assert content["detail"] if body in bad_statuses else content["label"] == expected[body].label
        counts = Counter(status for _, status, _ in responses)
        megabytes = psutil.Process(server.process.pid).memory_info().rss / 1e6
        rows.append(
            {
                "round": round_number,
                "good, with predict's label": counts[200],
                "damaged, 400": counts[400],
                "oversized, 413": counts[413],
                "resident MB": f"{megabytes:.0f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an exported student.onnx")
    parser.add_argument("photos", type=Path, help="a directory of JPEGs")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each timed run; 0 skips them")
    parser.add_argument("--soak-seconds", type=float, default=4, help="of each round of the soak; 0 skips it")
    options = parser.parse_args()

    small_files = [options.photos / name for name in walk_images(options.photos)]
    small_files = small_files[:: max(len(small_files) // SMALL_IMAGE_COUNT, 1)][:SMALL_IMAGE_COUNT]
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_jpegs(options.photos, Path(temporary_directory), PHONE_IMAGE_COUNT)
        files = {"small": small_files, "12 megapixels": sorted(Path(temporary_directory).iterdir())}
        workloads = {name: [file.read_bytes() for file in paths] for name, paths in files.items()}
        predictions = stillhouse.load(options.model).predict([file for paths in files.values() for file in paths])
    all_bodies = [body for bodies in workloads.values() for body in bodies]
    expected = dict(zip(all_bodies, predictions.itertuples(), strict=True))

    with run_server(STILLHOUSE, "serve", options.model, "--port", 0) as server:
        check_agreement(server, expected, options.clients)
        if options.seconds:
            compare_throughput(options.model, server, workloads, options.clients, options.seconds)
        if options.soak_seconds:
            run_soak(server, expected, options.clients, options.soak_seconds)
