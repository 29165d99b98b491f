"""The server on the demo model: python bench/server.py latency|mixed

latency: what a request costs beyond making the picture and encoding its PNG.
mixed: 1,000 requests from eight clients, a tenth of them bad or abandoned. None may be lost, and memory must stay flat.
"""

import base64
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles
from subprocess import DEVNULL
from unittest.mock import patch

import numpy as np
from PIL import Image

import impasto
from impasto.pipeline.images.autoencoder import Autoencoder
from impasto.pipeline.images.save import encode_png

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.serving import connect, from_base64, metric, reply, send, serving, serving_command, to_base64, until

WARM_UPS, PAIRS = 3, 60
MOST_GROWTH = 16 << 20  # more than this over the second half of the requests is a leak
REQUESTS, ROUNDS, CLIENTS = 1000, 10, 8


def latency():
    """Times one 20-step job through the API and through the server, in turn, until the client has the whole reply.

    A large job's time varies by more than is being measured. So the job is small, and its decoder's result is swapped
    for a picture of full size, with grain so that it compresses like a photograph.
    """
    settings = {"width": 32, "height": 32, "steps": 20}
    with serving() as (url, _), impasto.Pipeline.load(device="cpu", threads=1) as pipe:
        connection = connect(url)
        for size in (512, 1024):
            pixels, times = np.random.default_rng(0).normal(128, 4, (size, size, 3)).astype(np.uint8), []
            with patch.object(Autoencoder, "decode", return_value=pixels):
                for seed in range(WARM_UPS + PAIRS):
                    began = time.perf_counter()
                    result = pipe.generate("a red circle", seed=seed, **settings)
                    png = encode_png(result.images[0], result.parameters[0])
                    middle = time.perf_counter()
                    answer = send(connection, {"prompt": "a red circle", "seed": seed, **settings}).getresponse().read()
                    times.append((1000 * (middle - began), 1000 * (time.perf_counter() - middle)))
                    assert base64.b64decode(json.loads(answer)["images"][0]) == png
            low, added, high = quantiles([served - direct for direct, served in times[WARM_UPS:]], n=4)
            print(
                f"{size}x{size}, a PNG of {len(png) >> 10} KiB: {median(direct for direct, _ in times):.1f} ms through "
                f"the API; the server adds {added:.1f} ms (quartiles {low:.1f} and {high:.1f})",
                flush=True,
            )


def _request(url, number):
    """Sends the mix's request of this number, and returns what became of it."""
    draw = random.Random(number)
    side = draw.choice((32, 48, 64))
    body = {"prompt": f"a red circle {number}", "seed": number, "width": side, "height": 32, "steps": 2}
    connection = connect(url)
    try:
        if number % 20 == 0:
            flaw = draw.choice(
                (
                    {"steps": 10**6},
                    {"width": "wide"},
                    {"sampler_name": "none"},
                    {"tiling": True},
                    {"prompt": "(" * 500},
                    {"override_settings": {"sd_model_checkpoint": "../absent"}},
                )
            )
            return "refused" if reply(send(connection, body | flaw))[0] in (404, 422) else "LOST"
        if number % 20 == 10:  # in the queue, or in mid-job
            send(connection, body | {"steps": 500, "n_iter": 1000})
            time.sleep(draw.random() * 0.3)
            return "abandoned"
        kind = draw.choice(("txt2img", "txt2img", "txt2img", "batch", "hires", "img2img", "openai"))
        if kind == "openai":
            asked = {"prompt": body["prompt"], "seed": number, "size": f"{side}x32", "steps": 2}
            status, answer = reply(send(connection, asked, "/v1/images/generations"))
            images = [each["b64_json"] for each in answer.get("data", ())]
        else:
            noise = Image.fromarray(np.random.default_rng(number).integers(0, 256, (40, 40, 3), np.uint8))
            more = {
                "batch": {"batch_size": 2},
                "hires": {"enable_hr": True},
                "img2img": {"init_images": [to_base64(noise)]},
            }
            route = "img2img" if kind == "img2img" else "txt2img"
            status, answer = reply(send(connection, body | more.get(kind, {}), f"/sdapi/v1/{route}"))
            images = answer.get("images", ())
        pictures = [from_base64(each) for each in images]
        own = all(
            picture.info["parameters"].startswith(f"{body['prompt']}\n")
            and f"Seed: {number + index}," in picture.info["parameters"]
            and picture.width == side * (1 + (kind == "hires"))
            for index, picture in enumerate(pictures)
        )
        return "answered" if status == 200 and own and len(pictures) == 1 + (kind == "batch") else "LOST"
    finally:
        connection.close()


def mixed():
    """Sends the mix of requests, and returns whether none was lost and memory stayed flat."""
    outcomes, resident = Counter(), []
    with (
        serving_command("--device", "cpu", "-t", 1, stderr=DEVNULL) as (url, _),
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for numbers in np.array_split(range(REQUESTS), ROUNDS):
            outcomes.update(clients.map(lambda number: _request(url, number), numbers.tolist()))
            until(lambda: not metric(url, "impasto_jobs_running") + metric(url, "impasto_jobs_waiting"))
            resident.append(metric(url, "process_resident_memory_bytes"))  # Linux only
        ended = {kind: metric(url, f'impasto_jobs_total{{outcome="{kind}"}}') for kind in ("done", "stopped", "failed")}
    growth = resident[-1] - resident[ROUNDS // 2 - 1]
    print(f"Clients saw {json.dumps(outcomes)}; the server counted {json.dumps(ended)}")
    print(f"MiB resident after each {REQUESTS // ROUNDS}: {', '.join(f'{size / 2**20:.0f}' for size in resident)}")
    print(f"The second half added {growth / 2**20:.1f} MiB")
    return not outcomes["LOST"] and ended["done"] == outcomes["answered"] and min(resident) > 0 and growth < MOST_GROWTH


if __name__ == "__main__":
    if sys.argv[1:] not in (["latency"], ["mixed"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as state:
        os.environ["IMPASTO_HOME"] = state
        if sys.argv[1] == "latency":
            latency()
        elif not mixed():
            sys.exit("Requests were lost, or memory kept growing.")
