"""The server's kept jobs, on the demo model: python bench/server_jobs.py kills|overhead|listing|waiting [COUNT]

kills: 1,000 mixed jobs from four users through three kills. None may be lost, doubled or seen by another user.
overhead: what a job costs beyond making its picture and encoding its PNG.
listing: how long a page of jobs takes with 1,000 in the store, and with 100,000.
waiting: the memory that a 48-megapixel inpainting request holds while it waits.
"""

import io
import json
import os
import random
import sqlite3
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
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

from support.serving import ENDLESS, QUICK, bearer, connect, metric, send, serving, serving_command, to_base64, until

JOBS = "/impasto/v1/jobs"
USERS, CLIENTS_EACH = ("ann", "bob", "cy", "di"), 3
KILLS = (0.1, 0.2, 0.3)  # shares of the jobs; the rest show one process's memory
MOST_GROWTH = 16 << 20
RESIDENT = "process_resident_memory_bytes"  # Linux only


def ask(connection, method, path, body=None, headers=None):
    connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json", **(headers or {})})
    response = connection.getresponse()
    return response.status, response.read()


class Clients:
    """They behave as a back end would: each job has a key, and what gets no answer is sent again."""

    def __init__(self):
        self.url, self.outcomes, self.ids = None, [], {user: [] for user in USERS}

    def call(self, user, method, path, body=None, key=None):
        headers = bearer(user) | ({"Idempotency-Key": key} if key else {})
        while True:
            with suppress(OSError, HTTPException), closing(connect(self.url)) as connection:
                if (answer := ask(connection, method, path, body, headers))[0] not in (429, 503):
                    return answer
            time.sleep(0.05)

    def job(self, number):
        self.outcomes.append(self._job(number, USERS[number % 4]))

    def _job(self, number, user):
        draw = random.Random(number)
        noise = to_base64(Image.fromarray(np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)))
        kinds = {
            "batch": {"batch_size": 2},
            "wide": {"width": 48},
            "hires": {"enable_hr": True, "hr_scale": 1.5},
            "img2img": {"init_images": [noise]},
            "inpaint": {"init_images": [noise], "mask": to_base64(Image.new("1", (32, 32), 1))},
            "cancel": {"steps": 500, "n_iter": 100},
        }
        kind = draw.choices([*kinds, "plain"], [2, 2, 1, 2, 1, 1, 11])[0]
        body = {"prompt": f"a circle {user} {number}", "width": 32, "height": 32, "steps": 2} | kinds.get(kind, {})
        status, answer = self.call(user, "POST", JOBS, body, str(number))
        if status != 202:
            return "LOST"
        path = f"{JOBS}/{(accepted := json.loads(answer))['id']}"
        self.ids[user].append(accepted["id"])
        self.call(user, *(("DELETE", path) if kind == "cancel" else ("GET", f"{path}/events")))
        job = json.loads(self.call(user, "POST", JOBS, body, str(number))[1])
        if job["id"] != accepted["id"]:
            return "DOUBLED"
        other = USERS[(number + draw.randint(1, 3)) % 4]
        if any(
            self.call(other, method, each)[0] != 404
            for method in ("GET", "DELETE")
            for each in (path, *job["pictures"])
        ):
            return "SEEN"
        if kind == "cancel":
            return job["status"] if job["status"] == "cancelled" else "LOST"
        texts = [Image.open(io.BytesIO(self.call(user, "GET", each)[1])).info["parameters"] for each in job["pictures"]]
        own = all(
            text.startswith(f"{body['prompt']}\n") and f"Seed: {accepted['seed'] + n}," in text
            for n, text in enumerate(texts)
        )
        is_whole = job["status"] == "done" and own and len(texts) == 1 + (kind == "batch")
        return "LOST" if not is_whole else "done" if job["tries"] == 1 else "done on another try"

    def listed(self, user):
        jobs, page = [], {"next": 1 << 62}
        while page["next"]:
            jobs += (page := json.loads(self.call(user, "GET", f"{JOBS}?limit=200&before={page['next']}")[1]))["jobs"]
        return jobs


def kills(folder, count=1000):
    clients, resident, passwords = Clients(), [], ",".join(f"{user}:secret" for user in USERS)
    flags = ("--device", "cpu", "-t", 1, "--outputs", folder, "--api-auth", passwords)

    def work():
        with ThreadPoolExecutor(len(USERS) * CLIENTS_EACH) as threads:
            list(threads.map(clients.job, range(count)))

    working = threading.Thread(target=work, daemon=True)
    for life, share in enumerate(KILLS):
        with serving_command(*flags, stderr=DEVNULL) as (clients.url, process):
            if not life:
                working.start()
            until(lambda share=share: len(clients.outcomes) >= share * count, 600)
            process.kill()
    with serving_command(*flags, stderr=DEVNULL) as (clients.url, _):
        for tenth in range(4, 11):
            until(lambda tenth=tenth: len(clients.outcomes) >= tenth * count // 10, 600)
            resident.append(metric(clients.url, RESIDENT, USERS[0]))
        working.join()
        listed = {user: clients.listed(user) for user in USERS}
    own_lists = all(sorted(job["id"] for job in listed[user]) == sorted(clients.ids[user]) for user in USERS)
    pictures = sum(len(job["pictures"]) for jobs in listed.values() for job in jobs)
    files, outcomes = len(list(folder.glob("[0-9]*/*.png"))), Counter(clients.outcomes)
    print(f"{json.dumps(outcomes)}; each user lists just their own: {own_lists}; {pictures} pictures in {files} files")
    print(f"MiB resident after the last kill, at each tenth: {', '.join(f'{size / 2**20:.0f}' for size in resident)}")
    return (
        own_lists
        and files == pictures
        and not any(map(str.isupper, outcomes))
        and resident[-1] - resident[2] < MOST_GROWTH
    )


def overhead(folder, count=60):
    """Times one job through the API and through the server, in turn, until the client knows that it is saved.

    As in server.py, the job is small, and its decoder's result is swapped for a grainy picture of full size.
    """
    settings = {"prompt": "a red circle", "width": 32, "height": 32, "steps": 4}
    with serving(outputs=folder) as (url, _), impasto.Pipeline.load(device="cpu", threads=1) as pipe:
        connection = connect(url)
        for size in (32, 512, 1024):
            pixels, times = np.random.default_rng(0).normal(128, 4, (size, size, 3)).astype(np.uint8), []
            with patch.object(Autoencoder, "decode", return_value=pixels):
                for seed in range(3 + count):
                    began = time.perf_counter()
                    result = pipe.generate(seed=seed, **settings)
                    png = encode_png(result.images[0], result.parameters[0])
                    middle = time.perf_counter()
                    job = json.loads(ask(connection, "POST", JOBS, settings | {"seed": seed})[1])["id"]
                    ask(connection, "GET", f"{JOBS}/{job}/events")
                    times.append(1000 * (time.perf_counter() - 2 * middle + began))
                    assert ask(connection, "GET", f"{JOBS}/{job}/pictures/0.png")[1] == png
            low, added, high = quantiles(times[3:], n=4)
            print(f"{size}x{size}, a PNG of {len(png) >> 10} KiB: {added:.1f} ms (quartiles {low:.1f} and {high:.1f})")
    return True


def _fill(url, service, count):
    """Fill a server's store with copies of one real job, all of them the listing user's."""
    job = json.loads(ask(connect(url), "POST", JOBS, QUICK)[1])["id"]
    ask(connect(url), "GET", f"{JOBS}/{job}/events")
    with closing(sqlite3.connect(service.store.path)) as database, database:
        numbers = [(number, job) for number in range(1, count)]
        columns = "owner, NULL, NULL, summary, status, tries, outcome, NULL, bytes"
        database.executemany(f"INSERT INTO jobs SELECT ?1, ?1, {columns} FROM jobs WHERE id = ?2", numbers)
        picture = "number, file, parameters, pictures.bytes FROM pictures JOIN jobs ON job = created"
        database.executemany(f"INSERT INTO pictures SELECT ?1, {picture} WHERE id = ?2", numbers)


def listing(folder, count=100_000):
    """Two servers are asked in turn, so that whatever else the machine does slows both alike."""
    with serving(outputs=folder / "few") as few, serving(outputs=folder / "many") as many:
        servers = {count // 100: few, count: many}
        for total, server in servers.items():
            _fill(*server, total)
        connections = {total: connect(url) for total, (url, _) in servers.items()}
        for name, query in {"The newest 50": "", "50 from half way": "before={}", "No match": "status=failed"}.items():
            times = {total: [] for total in servers}
            for total, connection in [*connections.items()] * 100:
                began = time.perf_counter()
                assert ask(connection, "GET", f"{JOBS}?{query.format(total // 2)}")[0] == 200
                times[total].append(1000 * (time.perf_counter() - began))
            print(f"{name}: {'; '.join(f'{median(own):.2f} ms among {total:,}' for total, own in times.items())}")
    return True


def waiting(folder, count=8):
    photograph = Image.radial_gradient("L").resize((8000, 6000)).convert("RGB")
    (mask := Image.new("1", photograph.size)).paste(1, (3000, 2000, 4000, 3000))
    body = QUICK | {"init_images": [to_base64(photograph, "JPEG")], "mask": to_base64(mask)}
    with serving_command("--device", "cpu", "-t", 1, stderr=DEVNULL) as (url, _):
        connections, resident = [send(connect(url), ENDLESS)], []
        until(lambda: metric(url, "impasto_jobs_running"))
        for number in range(1, count + 1):
            connections.append(send(connect(url), body, "/sdapi/v1/img2img"))
            until(lambda number=number: metric(url, "impasto_jobs_waiting") == number)
            resident.append(metric(url, RESIDENT) / 2**20)
    sizes = ", ".join(f"{size:.0f}" for size in resident)
    print(f"MiB resident after each body of {len(json.dumps(body)) / 2**20:.1f} MiB: {sizes}")
    return True


if __name__ == "__main__":
    modes = {each.__name__: each for each in (kills, overhead, listing, waiting)}
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in modes:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as state:
        os.environ["IMPASTO_HOME"] = state
        if not modes[sys.argv[1]](Path(state, "outputs"), *map(int, sys.argv[2:])):
            sys.exit("Jobs were lost, doubled or seen by another user, or memory kept growing.")
