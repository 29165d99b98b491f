"""Batching, the bound, stopping, and failures."""

import itertools
import json
import random
import threading

import numpy as np
import pytest
from support.serving import ENDLESS, QUICK, connect, from_base64, metric, reply, send, serving, until

from impasto import DeviceError, NumericError
from impasto.pipeline.job import Job
from impasto.pipeline.request import Request
from impasto.pipeline.sampling_pass import SamplingPass
from impasto.server import pictures
from impasto.server.batch_queue import BatchQueue, Ticket
from impasto.server.tasks import GenerateTask, ModelRef, OutputOptions

FAULTS = {
    13: NumericError("Unlucky."),
    14: DeviceError("The driver failed."),
    15: MemoryError("a secret"),
    16: ZeroDivisionError("a secret"),
}


@pytest.fixture
def enqueue(served, url):
    def one(body):
        waiting = len(served[1].jobs.all)
        connection = send(connect(url), QUICK | body)
        until(lambda: len(served[1].jobs.all) > waiting)
        return connection

    return one


@pytest.fixture
def batches(monkeypatch):
    """The seeds of each job that runs. A job that holds a seed of FAULTS fails."""
    seen, run = [], Job.run

    def recorded(self, subjects, *rest):
        seen.append(seeds := [subject.seed for subject in subjects])
        if len(seeds) < 10 and (unlucky := FAULTS.keys() & seeds):
            raise FAULTS[unlucky.pop()]
        return run(self, subjects, *rest)

    monkeypatch.setattr(Job, "run", recorded)
    return seen


def test_waiting_requests_share_a_batch_and_each_gets_its_own_picture(busy, enqueue, batches, pipe, url):
    bodies = [
        {"prompt": "a red circle", "seed": 1},
        {"seed": 2, "width": 32},
        {"prompt": "a blue star", "seed": 3, "negative_prompt": "green"},
        {"seed": 4, "override_settings": {"sd_model_checkpoint": "other"}},
        {"prompt": "a green square", "seed": 5, "batch_size": 2},
    ]
    images = metric(url, "impasto_images_total")
    with busy():
        connections = [enqueue(body) for body in bodies]
    answers = [reply(connection)[1] for connection in connections]
    assert batches[1:] == [[1, 3, 5, 6], [2], [4]]
    for body, answer in list(zip(bodies, answers, strict=True))[::2]:
        for got, want in zip(answer["images"], pipe.generate(**QUICK | body).images, strict=True):
            assert np.abs(np.asarray(from_base64(got), int) - np.asarray(want)).mean() < 1
    assert metric(url, "impasto_images_total") == images + 6


def test_a_full_queue_refuses_and_recovers(busy, enqueue, http, url):
    with busy():
        connections = [enqueue({"steps": 1, "seed": seed}) for seed in range(11)]
        refused = http.post("/sdapi/v1/txt2img", json=QUICK)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert (metric(url, "impasto_jobs_running"), metric(url, "impasto_jobs_waiting")) == (1, 11)
    assert [json.loads(reply(connection)[1]["info"])["seed"] for connection in connections] == list(range(11))
    assert metric(url, 'impasto_responses_total{route="/sdapi/v1/txt2img",status="429"}') == 1


@pytest.mark.parametrize("how", ["interrupt", "hang up"])
def test_a_job_stops_within_a_step(how, served, url, http, monkeypatch):
    """The worker is held after its third step until the stop has arrived."""
    steps, run, held, released = [], SamplingPass.run, threading.Event(), threading.Event()

    def gated(*arguments):
        for latents in run(*arguments):
            steps.append(1)
            yield latents
            if len(steps) == 3:
                held.set()
                released.wait()

    monkeypatch.setattr(SamplingPass, "run", gated)
    connection = send(connect(url), ENDLESS | {"n_iter": 1, "override_settings": {"show_progress_every_n_steps": 1}})
    try:
        assert held.wait(300)
        until(lambda: http.get("/sdapi/v1/progress").json()["state"]["sampling_step"] == 3)
        progress = http.get("/sdapi/v1/progress").json()
        assert (progress["state"]["sampling_steps"], from_base64(progress["current_image"]).size) == (500, (16, 16))
        assert http.get("/sdapi/v1/progress?skip_current_image=true").json()["current_image"] is None
        if how == "interrupt":
            assert http.post("/sdapi/v1/interrupt").json() == {}
            assert reply(connection)[1]["images"] == []
        connection.close()
        until(lambda: not served[1].jobs.all)
    finally:
        released.set()
    assert http.post("/sdapi/v1/txt2img", json=QUICK).status_code == 200
    assert len(steps) - QUICK["steps"] in (3, 4)


def test_an_interrupt_returns_the_finished_pictures_and_spares_the_queue(served, enqueue, http):
    long, next_up = enqueue({"n_iter": 1000}), enqueue({"width": 32})
    until(lambda: len(served[1].jobs.all[0].pictures) >= 2)
    http.post("/sdapi/v1/interrupt")
    info = json.loads((answer := reply(long)[1])["info"])
    assert info["interrupted"] and 2 <= len(answer["images"]) < 1000
    assert info["all_seeds"] == list(range(7, 7 + len(answer["images"])))
    assert len(reply(next_up)[1]["images"]) == 1


@pytest.mark.parametrize(("actions", "seeds"), [(["skip"], [7, 8, 11, 12]), (["skip", "stop"], [7, 8])])
def test_a_skip_gives_up_one_batch(actions, seeds, served, enqueue, http, url, monkeypatch):
    """The worker is held in the second of three batches."""
    run, calls, held, released = SamplingPass.run, itertools.count(), threading.Event(), threading.Event()

    def gated(*arguments):
        if next(calls) == 1:
            held.set()
            released.wait()
        return run(*arguments)

    monkeypatch.setattr(SamplingPass, "run", gated)
    retries = metric(url, "impasto_retries_total")
    try:
        connection = enqueue({"batch_size": 2, "n_iter": 3})
        assert held.wait(300)
        for action in actions:
            assert http.post("/sdapi/v1/skip" if action == "skip" else "/sdapi/v1/interrupt").status_code == 200
    finally:
        released.set()
    info = json.loads(reply(connection)[1]["info"])
    assert (info["seed"], info["all_seeds"], info["interrupted"]) == (7, seeds, "stop" in actions)
    assert metric(url, "impasto_retries_total") == retries


def test_one_that_leaves_a_batch_or_the_queue_harms_no_other(served, busy, enqueue, batches):
    with busy():
        early, leaver, stayer = (enqueue({"seed": seed, "steps": 40}) for seed in (1, 2, 3))
        early.close()
        until(lambda: len(served[1].jobs.all) == 3)
    until(lambda: len(batches) == 2)
    leaver.close()
    assert json.loads(reply(stayer)[1]["info"])["all_seeds"] == [3]
    assert batches[1:] == [[2, 3]]


@pytest.mark.parametrize(("seed", "said"), [(13, "Unlucky."), (16, "ZeroDivisionError")])
def test_a_failure_is_only_its_own_requests(busy, enqueue, batches, seed, said):
    with busy():
        bad, good = enqueue({"seed": seed}), enqueue({"seed": 1})
    status, refusal = reply(bad)
    assert status == 500 and said in refusal["detail"] and "secret" not in refusal["detail"]
    assert len(reply(good)[1]["images"]) == 1
    assert batches[1:] == [[seed, 1], [seed], [1]]


def test_a_failure_of_the_device_or_the_server_is_told_and_counted(http, url, batches, monkeypatch):
    for seed, status, said in ((14, 500, "The driver failed."), (15, 507, "out of memory")):
        response = http.post("/sdapi/v1/txt2img", json=QUICK | {"seed": seed})
        assert (response.status_code, said in response.json()["detail"]) == (status, True)
    monkeypatch.setattr(pictures, "decode", None)
    assert "TypeError" in http.post("/sdapi/v1/png-info", json={"image": ""}).json()["detail"]
    assert metric(url, 'impasto_responses_total{route="/sdapi/v1/png-info",status="500"}') == 1


def test_the_device_goes_on_while_pictures_are_encoded(enqueue, batches, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    meeting, encode = threading.Barrier(2, timeout=300), pictures.encode
    monkeypatch.setattr(pictures, "encode", lambda *arguments: (meeting.wait(), encode(*arguments))[1])
    with serving(max_batch=1) as (url, _):  # neither picture is encoded until both jobs have run
        connections = [send(connect(url), QUICK | {"seed": seed}) for seed in (1, 2)]
        assert [reply(connection)[0] for connection in connections] == [200, 200]


def test_two_devices_work_at_once(blocker):
    with serving(devices=("cpu", "cpu")) as (url, service):
        holding = send(connect(url), blocker)
        until(lambda: service.jobs.running)
        assert reply(send(connect(url), QUICK))[0] == 200
        holding.close()


def test_batches_are_alike_bounded_and_fair():
    draw = random.Random(0)
    for _ in range(300):
        queue, waiting = BatchQueue(most := draw.choice((1, 4, 6, 8))), []
        for _ in range(draw.randint(1, 20)):
            weights, count, key = (
                ModelRef(None, version=draw.randrange(2)),
                draw.choice((1, 1, 2, 3, 9)),
                draw.choice("ab") if draw.random() < 0.8 else None,
            )
            waiting.append(
                Ticket(GenerateTask(weights, Request(), OutputOptions(), count, ((64, 64),), (1,), key), print)
            )
            queue.put(waiting[-1])
        while waiting:
            batch, first = queue.take(None), waiting[0].task
            alike = [each for each in waiting if (each.task.model_ref, each.task.key) == (first.model_ref, first.key)]
            assert batch and batch == alike[: len(batch)]
            if len(batch) > 1:
                images = sum(each.task.count for each in batch)
                assert first.key and images <= most and images in (2, 4, 8, most)
            waiting = [each for each in waiting if each not in batch]
