"""Users are kept apart, and take turns."""

import asyncio
import gc
import json
import logging
import random
from contextlib import ExitStack

import httpx
import pytest
from PIL import Image
from support.serving import QUICK, bearer, connect, reply, send, serving, to_base64, until

from impasto.pipeline.request import Request
from impasto.server.config import MAX_WAITING_BYTES, Access
from impasto.server.fair_queue import FairQueue
from impasto.server.http_errors import RefusedError
from impasto.server.job import ServerJob
from impasto.server.tasks import GenerateTask, ModelRef, OutputOptions

TINY = QUICK | {"width": 32, "height": 32, "steps": 1}
JOBS = "/impasto/v1/jobs"


@pytest.fixture(scope="module")
def served(models):
    with serving(models, access=Access(("ann:secret", "bob:secret")), max_queue=12) as pair:
        yield pair


@pytest.fixture
def ann(http):
    http.headers.update(bearer("ann"))
    return http


@pytest.fixture
def bob(url):
    with httpx.Client(base_url=url, headers=bearer("bob"), timeout=600, trust_env=False, verify=False) as client:
        yield client


@pytest.fixture
def enqueue(served, url):
    with ExitStack() as stack:

        def one(user, body):
            before = set(served[1].jobs.all)
            stack.callback((connection := send(connect(url), body, user=user)).close)
            until(lambda: set(served[1].jobs.all) - before)
            return connection

        yield one


def test_options_are_each_users_own(ann, bob):
    ann.post("/sdapi/v1/options", json={"sd_model_checkpoint": "other", "CLIP_stop_at_last_layers": 2})
    assert bob.get("/sdapi/v1/options").json()["CLIP_stop_at_last_layers"] == 1
    infos = [json.loads(each.post("/sdapi/v1/txt2img", json=TINY).json()["info"]) for each in (ann, bob)]
    assert [info["sd_model_name"] for info in infos] == ["other", "demo"]


def test_nothing_of_a_job_reaches_another_user(ann, bob, blocker):
    done = ann.post(JOBS, json=TINY, headers={"Idempotency-Key": "k"}).json()["id"]
    ann.get(f"{JOBS}/{done}/events")
    running = ann.post(JOBS, json=blocker).json()["id"]
    until(lambda: ann.get("/sdapi/v1/progress").json()["state"]["sampling_step"])

    seen = bob.get("/sdapi/v1/progress").json()
    assert (seen["progress"], seen["state"]["job_count"], seen["current_image"], seen["textinfo"]) == (0, 0, None, None)
    assert bob.get(JOBS).json()["jobs"] == []
    for job in (done, running):
        assert not any(map(bob.post("/internal/progress", json={"id_task": job}).json().get, ("active", "completed")))
        for method, rest in [("GET", "/events"), *((m, r) for m in ("GET", "DELETE") for r in ("", "/pictures/0.png"))]:
            assert bob.request(method, f"{JOBS}/{job}{rest}", params={"forget": True}).status_code == 404
        for route in ("interrupt", "skip", f"interrupt?id_task={job}"):
            bob.post(f"/sdapi/v1/{route}")
    own = bob.post(JOBS, json=TINY, headers={"Idempotency-Key": "k"}).json()["id"]
    assert own != done and bob.delete(f"{JOBS}/{own}?forget=true").json()["status"] == "cancelled"
    assert ann.get(f"{JOBS}/{running}").json()["status"] == "running"
    assert ann.get(f"{JOBS}/{done}/pictures/0.png").status_code == 200
    assert ann.delete(f"{JOBS}/{running}").json()["status"] == "cancelled"


def test_only_the_first_user_changes_engines_and_unloads(ann, bob):
    for path in ("/impasto/v1/builds", "/impasto/v1/engines/pin", "/impasto/v1/engines/remove"):
        assert bob.post(path, json={"name": "a"}).status_code == 403
        assert ann.post(path, json={"name": "a"}).status_code in (404, 422)
    assert [each.post("/sdapi/v1/unload-checkpoint").status_code for each in (bob, ann)] == [403, 200]


def test_an_interrupt_ends_one_request_of_a_batch(served, enqueue, ann, blocker):
    first = enqueue("bob", blocker | {"width": 32})
    connections = [enqueue(user, blocker | {"seed": seed}) for seed, user in enumerate(("bob", "ann", "ann", "bob"))]
    first.close()
    until(lambda: len(served[1].jobs.running) == len(served[1].jobs.all) == 4)
    ann.post("/sdapi/v1/interrupt")
    assert json.loads(reply(connections[1])[1]["info"])["interrupted"]
    assert [job.task.request.seed for job in served[1].jobs.running if not job.stopped] == [0, 2, 3]


def test_a_user_neither_fills_the_queue_nor_keeps_the_next_waiting(served, enqueue, ann, blocker):
    first = enqueue("ann", blocker)
    connections = [enqueue("ann", TINY | {"n_iter": 2}) for _ in range(5)]
    assert "Your share" in ann.post("/sdapi/v1/txt2img", json=TINY).json()["detail"]
    connections.append(enqueue("bob", TINY | {"n_iter": 2}))
    jobs = served[1].jobs.all[1:]
    first.close()
    assert [reply(each)[0] for each in connections] == [200] * 6
    assert [job.owner for job in sorted(jobs, key=lambda job: job.began)][:3] == ["name:ann", "name:bob", "name:ann"]


def test_waiting_requests_hold_no_decoded_pictures(enqueue, url, served, blocker):
    size = (301, 203)
    body = TINY | {"init_images": [to_base64(Image.new("RGB", size))], "mask": to_base64(Image.new("1", size, 1))}
    first = enqueue("ann", blocker)
    connections = [send(connect(url), body | {"seed": -1}, "/sdapi/v1/img2img", "bob") for _ in range(4)]
    until(lambda: len(served[1].jobs.all) == 5)
    for kept in (body, body | {"enable_hr": True, "init_images": [], "mask": "", "firstpass_image": body["mask"]}):
        assert reply(send(connect(url), kept, JOBS, "ann"))[0] == 202
    # Only the request that is next on the device has its picture and its mask.
    assert sum(type(each) is Image.Image and each.size == size for each in gc.get_objects()) == 2
    first.close()
    for info in (json.loads(reply(each)[1]["info"]) for each in connections):
        assert info["all_seeds"] == [info["seed"]]


def test_waiting_bodies_are_bounded_and_leave_room_for_others():
    queue, size = FairQueue(64, 1, 8, is_shared=True), MAX_WAITING_BYTES // 4
    with queue.reserve("ann", size), queue.reserve("ann", size):
        with pytest.raises(RefusedError, match="Your share"), queue.reserve("ann", size):
            pass
        with queue.reserve("bob", size), queue.reserve("cy", size), pytest.raises(RefusedError, match="is full"):
            queue.reserve("di", size).__enter__()


@pytest.mark.parametrize("seed", range(20))
def test_no_stream_of_jobs_starves_a_user(seed):
    """Three users keep the queue full, and a device takes a part of each batch. A fourth's job runs soon."""
    draw, queue, turns = random.Random(seed), FairQueue(999, 1, 8, is_shared=True), dict[ServerJob, asyncio.Event]()

    def submit(owner, key):
        job = ServerJob(owner, GenerateTask(ModelRef(None), Request(), OutputOptions(), 1, ((8, 8),), (1,), key))
        turns[job] = queue.enter(job)
        return job

    for round_ in range(40):
        while len(queue.jobs) < 20:
            submit(draw.choice("abc"), draw.choice(["x", "x", "x", "y", None][: 3 + seed % 3]))
        if round_ == 20:
            late = submit("d", "z")
        sent = [job for job in queue.jobs if turns[job].is_set()]
        assert len({job.batch for job in sent}) == 1 and len(sent) <= 8
        for job in sent[: max(1, len(sent) // 2)]:
            queue.started(job)
            queue.leave(job)
        if round_ == 25:  # the batch before it has eight jobs at most
            assert late not in queue.jobs


def test_the_log_has_each_request_and_its_refusal_and_no_prompt(bob, caplog):
    caplog.set_level(logging.INFO, "impasto.server")
    made = bob.post("/sdapi/v1/txt2img", json=TINY | {"prompt": "privé wombat"}, headers={"X-Request-Id": "mine-1"})
    refused = bob.post("/sdapi/v1/txt2img", json=TINY | {"prompt": "<lora:wombat:1>"})
    bob.post("/sdapi/v1/txt2img", json=TINY | {"enable_hr": True, "hr_prompt": "privé\n<lora:wombat:1>"})
    bob.get("/a%0Ab", headers=bearer("cy"))
    assert made.headers["X-Request-Id"] == "mine-1" and "wombat" in refused.text
    job, request, refusal, _, stranger = caplog.messages
    assert "request=mine-1 job=" in job and "model=demo status=done" in job
    assert request.startswith("request=mine-1 user=bob method=POST path=/sdapi/v1/txt2img status=200")
    assert f"request={refused.headers['X-Request-Id']} " in refusal and "cause=" in refusal and "LoRA" not in request
    assert "password is missing" in stranger and "\n" not in stranger
    assert not any(word in caplog.text for word in ("wombat", "priv", "secret"))
    assert 'impasto_jobs_total{model="demo",outcome="done"}' in bob.get("/metrics").text
