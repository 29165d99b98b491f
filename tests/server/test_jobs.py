"""Jobs that are kept: their routes, their quota, and what a stop or a kill leaves of them."""

import io
import json
import os
import shutil
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from support.serving import QUICK, connect, reply, send, serving, serving_command, to_base64, until

from impasto.errors import RequestError
from impasto.pipeline.sampling_pass import SamplingPass
from impasto.server import job_store
from impasto.server.job_store import JobStore

JOBS = "/impasto/v1/jobs"
TINY = QUICK | {"width": 32, "height": 32, "steps": 1}
SAMPLE = Path(__file__).parents[1] / "samples" / "jobs-1"
START = Image.radial_gradient("L").resize((32, 32)).convert("RGB")


def client_of(url):
    return httpx.Client(base_url=url, timeout=600, trust_env=False, verify=False)


@contextmanager
def restarted(folder, models=None, **config):
    with serving(models, outputs=folder, **config) as (url, _), client_of(url) as http:
        yield http


def events(http, job):
    return [json.loads(line) for line in http.get(f"{JOBS}/{job['id']}/events").text.splitlines()]


def ended(http, job):
    events(http, job)
    return http.get(f"{JOBS}/{job['id']}").json()


def picture(http, path):
    return Image.open(io.BytesIO(http.get(path).content))


def test_a_job_gives_the_pictures_of_the_python_api(http, pipe):
    accepted = http.post(JOBS, json={"prompt": "a star", "width": 32, "height": 32, "batch_size": 2})
    assert accepted.status_code == 202 and http.get(accepted.headers["Location"]).json()["id"] == accepted.json()["id"]
    live, job = events(http, accepted.json()), ended(http, accepted.json())
    want = pipe.generate("a star", width=32, height=32, batch_size=2, seed=accepted.json()["seed"])
    assert (job["status"], job["progress"], job["seeds"], job["parameters"]) == ("done", 1, want.seeds, want.parameters)
    assert np.array_equal([picture(http, path) for path in job["pictures"]], want.images)
    for told in (live, events(http, job)):
        assert [each["path"] for each in told if each["type"] == "picture"] == job["pictures"]
        assert told[-1] == {"type": "done", "interrupted": False}
    sent = http.get(f"{JOBS}/{job['id']}/events", headers={"Accept": "text/event-stream"}).text
    assert sent.endswith('data: {"type": "done", "interrupted": false}\n\n')
    assert http.delete(f"{JOBS}/{job['id']}").json() == job  # a late cancel loses nothing
    assert http.post(JOBS, json=TINY | {"model": "absent"}).status_code == 404


def test_a_job_runs_while_it_is_flushed_and_is_accepted_only_after(served, http, blocker, monkeypatch):
    flushed = []

    def fail_once_it_runs(descriptor):
        flushed.append(os.fstat(descriptor).st_ino)
        until(lambda: served[1].jobs.running)
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(job_store.os, "fsync", fail_once_it_runs)
    assert http.post(JOBS, json=blocker).status_code == 507
    assert flushed == [Path(f"{served[1].store.path}-wal").stat().st_ino]
    until(lambda: not served[1].jobs.all)
    assert http.get(JOBS).json()["jobs"][0]["status"] == "failed"


def test_hanging_up_leaves_a_job_running_and_cancelling_ends_it(http, blocker):
    running, waiting = (http.post(JOBS, json=body).json() for body in (blocker, TINY))
    for _ in range(2):
        with http.stream("GET", f"{JOBS}/{running['id']}/events") as response:
            assert any("Sampling" in line for line in response.iter_lines())
    assert [job["id"] for job in http.get(JOBS, params={"status": "queued"}).json()["jobs"]] == [waiting["id"]]
    assert [http.delete(f"{JOBS}/{job['id']}").json()["status"] for job in (waiting, running)] == ["cancelled"] * 2
    assert events(http, running)[-1] == {"type": "done", "interrupted": True}


def test_an_idempotency_key_gives_one_job(http):
    def submit(body):
        return http.post(JOBS, json=body, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as threads:
        ids = {each.json()["id"] for each in threads.map(submit, [TINY | {"seed": -1}] * 4)}
    assert len(ids) == 1 and submit(TINY).status_code == 409


def test_the_quota_refuses_new_work_and_only_its_owner_deletes(tmp_path):
    def pictures():
        return sorted(tmp_path.glob("*/*.png"))

    with restarted(tmp_path, quota=20_000) as http:
        http.post("/sdapi/v1/img2img", json=TINY | {"init_images": [to_base64(START)]})
        http.post("/v1/images/generations", json={"prompt": "", "size": "32x32", "steps": 1})
        assert (http.get(JOBS).json()["jobs"], pictures()) == ([], [])
        saving = TINY | {"save_images": True, "send_images": False, "batch_size": 2}
        assert http.post("/sdapi/v1/txt2img", json=saving).json()["images"] == [] and len(pictures()) == 2
        while (answer := http.post(JOBS, json=TINY)).status_code == 202:
            ended(http, answer.json())
        assert answer.status_code == http.post("/sdapi/v1/txt2img", json=saving).status_code == 507
        assert "quota" in answer.text and http.post("/sdapi/v1/txt2img", json=TINY).status_code == 200

        jobs, page = [], {"next": 1 << 62}
        while page["next"]:
            jobs += (page := http.get(JOBS, params={"limit": 2, "before": page["next"]}).json())["jobs"]
        assert len(pictures()) == len(jobs) + 1 > 3 and jobs == http.get(JOBS).json()["jobs"]
        assert sum(path.stat().st_size for path in pictures()) < page["used_bytes"] <= 20_000
        http.delete(jobs[-1]["pictures"][0])
        assert http.get(f"{JOBS}/{jobs[-1]['id']}").json()["seeds"] == [8]
        for job in jobs:
            http.delete(f"{JOBS}/{job['id']}", params={"forget": True})
        assert (http.get(JOBS).json()["used_bytes"], pictures()) == (0, [])


def test_a_stopped_server_runs_its_jobs_after_a_restart_with_the_users_options(tmp_path, models, pipe, blocker):
    with restarted(tmp_path, models) as http:
        http.post("/sdapi/v1/options", json={"sd_model_checkpoint": "other", "randn_source": "CPU"})
        running = http.post(JOBS, json=blocker).json()
        body = TINY | {"seed": -1, "init_images": [to_base64(START)], "model": "demo"}
        waiting = http.post(JOBS, json=body).json()
        until(lambda: http.get(f"{JOBS}/{running['id']}").json()["tries"])
    with restarted(tmp_path, models) as http:
        until(lambda: http.get(f"{JOBS}/{running['id']}").json()["status"] == "running")
        assert [http.delete(f"{JOBS}/{running['id']}").json()[key] for key in ("tries", "model")] == [1, "more/other"]
        want = pipe.generate(**TINY | {"seed": waiting["seed"]}, image=START, rng="cpu").images[0]
        assert np.array_equal(picture(http, ended(http, waiting)["pictures"][0]), want)
    assert to_base64(START).encode()[100:200] not in (tmp_path / "jobs.sqlite").read_bytes()


@pytest.mark.full
def test_a_job_that_kills_its_worker_fails_after_three_tries(tmp_path, blocker):
    """A copy of the folder while the job runs is what a kill leaves."""
    jobs = []
    for life in range(3):
        with restarted(tmp_path / str(life)) as http:
            jobs = jobs or [http.post(JOBS, json=body).json() for body in (blocker, TINY)]
            until(lambda: http.get("/sdapi/v1/progress").json()["state"]["sampling_step"])
            shutil.copytree(
                tmp_path / str(life), tmp_path / str(life + 1), ignore=shutil.ignore_patterns(".*", "*-shm")
            )
    with restarted(tmp_path / "3") as http:
        killer, bystander = (ended(http, job) for job in jobs)
    assert (killer["status"], killer["tries"], bystander["status"], bystander["tries"]) == ("failed", 3, "done", 1)
    assert "3 times" in killer["error"]["text"]


def test_a_store_of_version_1_opens_whole(tmp_path, pipe):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.executescript((SAMPLE / "jobs.sql").read_text())
    with restarted(tmp_path) as http:
        waiting, done = (ended(http, job) for job in http.get(JOBS).json()["jobs"])
        assert (done["status"], done["prompt"], done["seeds"]) == ("done", "a red circle", [7])
        assert http.get(done["pictures"][0]).content == next(SAMPLE.glob("*/*.png")).read_bytes()
        assert http.post(JOBS, json=TINY, headers={"Idempotency-Key": "first"}).json()["id"] == done["id"]
        want = pipe.generate(**TINY | {"seed": 8}, image=START, clip_skip=2).images[0]
        assert np.array_equal(picture(http, waiting["pictures"][0]), want)


def test_the_stores_rules(tmp_path, monkeypatch):
    monkeypatch.setattr(job_store, "EMPTY_JOB_SECONDS", -1)
    with closing(JobStore(tmp_path, 1 << 20)) as store, closing(JobStore(tmp_path, 1 << 20)) as second:
        empty, pictured, _ = (store.add(name, "ann", {"seed": 0}, 0, {}) for name in "abc")
        store.save(pictured, 0, b"png", "")
        for job in (empty, pictured):
            store.finish(job, "cancelled", {})
        store.add("d", "ann", {}, 0)
        assert [job.id for job in store.newest("ann", 9, 1 << 62)] == ["d", "c", "b"]
        assert second.unfinished() == []  # a second server does not run the first one's jobs
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.execute(f"PRAGMA user_version = {job_store.VERSION + 1}")
    with pytest.raises(RequestError, match="Upgrade Impasto"):
        JobStore(tmp_path, 1)


def test_readiness_waits_for_a_warm_model(monkeypatch):
    run, released = SamplingPass.run, threading.Event()
    monkeypatch.setattr(SamplingPass, "run", lambda *arguments: released.wait() and run(*arguments))
    with serving() as (url, _), client_of(url) as http:
        statuses = [http.get(path).status_code for path in ("/health", "/ready", "/ready")]
        released.set()
        assert statuses == [200, 503, 503]
        until(lambda: http.get("/ready").status_code == 200)


@pytest.mark.full
@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_the_command_survives_a_kill_and_finishes_running_work_on_sigterm(tmp_path, pipe):
    flags = ("--device", "cpu", "-t", 1, "--outputs", tmp_path, "--grace", 600)
    with serving_command(*flags) as (url, process), client_of(url) as http:
        job = http.post(JOBS, json=TINY | {"n_iter": 30, "seed": -1}).json()
        until(lambda: http.get(f"{JOBS}/{job['id']}").json()["pictures"])
        os.kill(process.pid, signal.SIGKILL)
    with serving_command(*flags) as (url, process), client_of(url) as http:
        later, waiting = http.post(JOBS, json=TINY | {"n_iter": 30}).json(), send(connect(url), TINY | {"n_iter": 999})
        last = http.post(JOBS, json=TINY).json()
        until(lambda: http.get(f"{JOBS}/{later['id']}").json()["status"] == "running")
        process.send_signal(signal.SIGTERM)
        assert reply(waiting)[0] == 503 and process.wait(300) == -signal.SIGTERM
    with closing(JobStore(tmp_path, 1)) as store:
        killed, later, last = (store.find("anonymous", each["id"]) for each in (job, later, last))
    assert [each.status for each in (killed, later, last)] == ["done", "done", "queued"]
    assert len(list(tmp_path.glob("[0-9]*/*.png"))) == 60
    want = pipe.generate(**TINY | {"seed": job["seed"] + 29}).images[0]
    assert np.array_equal(Image.open(tmp_path / killed.pictures[29].file), want)
