"""Eight clients of the server against one, on SD1.5 at 512: python bench/gpu_server.py [--dry-run]

Each client asks for one picture after another, each with a new prompt. The clients have a process of their own.
--dry-run takes the demo model on the CPU, to try the script.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.serving import connect, metric, reply, send, serving

ROUNDS = 3


def ask(connection, body):
    status, answer = reply(send(connection, body))
    assert status == 200 and len(answer["images"]) == body.get("batch_size", 1), answer


def images_per_second(url, body, clients, each):
    def client(_):
        connection = connect(url)
        for _ in range(each):
            ask(connection, {**body, "prompt": f"a lighthouse on a cliff, number {time.perf_counter_ns()}"})

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return clients * each / (time.perf_counter() - began)


def main():
    dry, began = "--dry-run" in sys.argv, time.perf_counter()
    body = {"width": 64, "height": 64, "steps": 2} if dry else {"width": 512, "height": 512, "steps": 20}
    with ExitStack() as stack:
        os.environ.setdefault("IMPASTO_HOME", stack.enter_context(tempfile.TemporaryDirectory()))
        if dry:
            from impasto.checkpoints.loading import open_checkpoint

            model = open_checkpoint(None)
        else:
            from gpu_models import checkpoint

            model = checkpoint("sd15")
        for module in ("pipeline.pipeline", "server.validation"):  # the seeded weights are in no file
            stack.enter_context(patch(f"impasto.{module}.open_checkpoint", lambda *_, **__: model))
        url, _ = stack.enter_context(serving(devices=("cpu" if dry else "cuda",)))
        outside = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        for size in (8, 4, 2, 1):  # the largest first, so that the arena grows once
            ask(connect(url), {**body, "batch_size": size})
            print(f"Batch {size} is ready after {time.perf_counter() - began:.1f} s", flush=True)

        rates = {1: [], 8: []}
        for _ in range(ROUNDS):
            for clients, each in ((1, 6), (8, 4)):
                before = [metric(url, f"impasto_batch_requests_{part}") for part in ("sum", "count")]
                rates[clients].append(outside.submit(images_per_second, url, body, clients, each).result())
                total, count = (metric(url, f"impasto_batch_requests_{part}") for part in ("sum", "count"))
                company = (total - before[0]) / (count - before[1])
                print(f"{clients} clients: {rates[clients][-1]:.2f} images/s, in batches of {company:.1f}", flush=True)
    ratio = median(rates[8]) / median(rates[1])
    print(f"Medians: one client {median(rates[1]):.2f} images/s, eight {median(rates[8]):.2f}: {ratio:.2f}x")


if __name__ == "__main__":
    main()
