"""`impasto serve --ray` on a local cluster of two replicas."""

import io
import json
import os
import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image
from support.serving import ENDLESS, QUICK, connect, from_base64, metric, reply, send, serving_command, until

# Run by every Python process of the cluster. It refuses, and writes down, any address but loopback, and notes
# each time that a replica opens a checkpoint.
_WATCHDOG = """
import os, sys

def audit(event, arguments):
    if event == "open" and str(arguments[0]).endswith("model_index.json") and "worker" in sys.argv[0]:
        with open(os.environ["OPENED_LOG"], "a") as log:
            print(arguments[0], file=log)
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.environ["OUTSIDE_LOG"], "a") as log:
            print(event, host, sys.argv[0], file=log)
        raise OSError("only loopback is allowed")

sys.addaudithook(audit)
"""

# Starting Ray costs as much as all other tests of the server, and it gives up on a machine that is short of CPU.
pytestmark = [pytest.mark.full, pytest.mark.skipif(sys.platform == "win32", reason="ends the server with SIGINT")]


@pytest.fixture(scope="module")
def cluster(models):
    with tempfile.TemporaryDirectory() as folder:  # a short path, since Ray keeps sockets in it
        Path(folder, "sitecustomize.py").write_text(_WATCHDOG)
        outside, opened = Path(folder, "outside.log"), Path(folder, "opened.log")
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
            "OUTSIDE_LOG": str(outside),
            "OPENED_LOG": str(opened),
            "RAY_TMPDIR": folder,
            "HOME": folder,  # Ray keeps a token there
            "IMPASTO_HOME": f"{folder}/home",
        }
        flags = ("--ray", "--replicas", 2, "--device", "cpu", "-t", 1, "--max-batch", 2, "--models", models)
        with serving_command(*flags, env=variables) as (url, process):
            yield url, psutil.Process(process.pid), opened
            children = psutil.Process(process.pid).children(recursive=True)
        assert not outside.exists(), outside.read_text()
        until(lambda: not any(map(_lives, children)))


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_routes_work_through_the_replicas(cluster):
    url, *_ = cluster
    with httpx.Client(base_url=url, timeout=600, trust_env=False, verify=False) as http:
        builds = [send(connect(url), {"profiles": ["name=small,size=32"]}, "/impasto/v1/builds") for _ in range(2)]
        events = [json.loads(line) for connection in builds for line in connection.getresponse()]
        assert sorted(event["built"] for event in events if event["type"] == "engine") == [False, True]
        small = QUICK | {"width": 32, "height": 32}
        assert http.post("/impasto/v1/explain", json=small).json()["passes"][0]["engine"] == "small"
        assert "engine small" in http.post("/sdapi/v1/txt2img", json=small).json()["info"]

        endless = send(connect(url), ENDLESS)
        until(lambda: http.get("/sdapi/v1/progress").json()["state"]["sampling_step"])
        http.post("/sdapi/v1/interrupt")
        assert json.loads(reply(endless)[1]["info"])["interrupted"]


def test_requests_go_to_the_replica_that_holds_their_checkpoint(cluster):
    url, _, opened = cluster

    def loads_in_a_round():
        before = opened.read_text().count("\n")
        for name in ("demo", "other") * 5:
            body = QUICK | {"width": 32, "height": 32, "steps": 1, "override_settings": {"sd_model_checkpoint": name}}
            assert reply(send(connect(url), body))[0] == 200
        return opened.read_text().count("\n") - before

    assert loads_in_a_round() > 0
    assert any(loads_in_a_round() == 0 for _ in range(8))  # the router takes a moment to learn who holds what


def test_killing_a_replica_loses_no_accepted_request(cluster, pipe):
    url, server, _ = cluster
    replicas = [
        each for each in server.children(recursive=True) if _lives(each) and "ServeReplica" in each.cmdline()[0]
    ]
    assert len(replicas) == 2
    body = QUICK | {"steps": 8, "n_iter": 2}
    connections = [send(connect(url), body | {"seed": 10 * number}) for number in range(6)]
    until(lambda: metric(url, "impasto_jobs_running") >= 2)  # these cannot share a batch, so both replicas work
    replicas[0].kill()
    for number, connection in enumerate(connections):
        status, answer = reply(connection)
        assert status == 200 and json.loads(answer["info"])["all_seeds"] == [10 * number, 10 * number + 1]
        want = pipe.generate(**QUICK | {"steps": 8, "seed": 10 * number + 1}).images[0]
        assert np.array_equal(from_base64(answer["images"][1]), want)
    assert metric(url, "impasto_retries_total") >= 1


def test_a_kept_job_runs_on_ray_and_fails_when_it_has_killed_three_replicas(cluster, pipe):
    url, server, _ = cluster
    with httpx.Client(base_url=f"{url}/impasto/v1", timeout=600, trust_env=False, verify=False) as http:
        killer = http.post("/jobs", json=ENDLESS).json()["id"]
        for tries in (1, 2, 3):
            until(lambda tries=tries: http.get(f"/jobs/{killer}").json()["tries"] == tries, 300)
            for each in server.children(recursive=True):
                if _lives(each) and "ServeReplica" in "".join(each.cmdline()[:1]):
                    each.kill()
        assert "3 times" in http.get(f"/jobs/{killer}/events").text.splitlines()[-1]
        job = http.post("/jobs", json=QUICK).json()["id"]
        http.get(f"/jobs/{job}/events")
        got = Image.open(io.BytesIO(http.get(f"/jobs/{job}/pictures/0.png").content))
        assert np.array_equal(got, pipe.generate(**QUICK).images[0])
