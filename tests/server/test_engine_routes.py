import json

from support.serving import QUICK, from_base64

from impasto.cli.main import main

PROFILES = ["name=small,size=32:32:64", "name=large,size=32:64:64"]


def lines(response):
    assert response.headers["Content-Type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.text.splitlines()]


def test_building_explaining_pinning_and_removing(http, models, capsys):
    def chosen():
        return [each["engine"] for each in http.post("/impasto/v1/explain", json=hires).json()["passes"]]

    hires = QUICK | {"width": 32, "height": 32, "enable_hr": True}
    assert chosen() == [None, None]
    events = lines(http.post("/impasto/v1/builds", json={"models": ["demo", "other", "torn"], "profiles": PROFILES}))
    assert [(e["name"], e["built"]) for e in events if e["type"] == "engine"] == [("small", True), ("large", True)]
    assert [e["subject"] for e in events if e["type"] == "failure"] == ["models/Stable-diffusion/torn.safetensors"]
    assert events[-1] == {"type": "done", "interrupted": False}
    assert chosen() == ["small", "large"]

    flags = ["-m", str(models / "Stable-diffusion/demo"), "-W", "32", "-H", "32", "--hires-scale", "2"]
    for topic in ("explain", "memory"):
        assert main([topic, *flags, "--device", "cpu", "-t", "1", "--json"]) == 0
        printed, answer = json.loads(capsys.readouterr().out), http.post(f"/impasto/v1/{topic}", json=hires).json()
        assert all(each.pop("build_request") is None for each in answer.get("passes", ()))
        assert answer == {key: printed[key] for key in answer}

    pinned = http.post("/impasto/v1/engines/pin", json={"name": "large"}).json()
    assert [(e["name"], e["pinned"], e["width"]["opt"]) for e in pinned] == [("large", True, 64), ("small", False, 32)]
    assert chosen() == ["large", "large"]
    http.post("/impasto/v1/engines/unpin", json={"name": "large"})
    assert [e["name"] for e in http.post("/impasto/v1/engines/remove", json={"name": "large"}).json()] == ["small"]
    assert chosen() == ["small", "small"]
    assert http.post("/impasto/v1/engines/remove", json={"name": "large"}).status_code == 404


def test_a_bad_profile_is_refused_before_the_queue(http):
    for body in ({"profiles": ["size=big"]}, {"presets": ["huge"]}, {"profile": "size=64"}):
        assert http.post("/impasto/v1/builds", json=body).status_code == 422


def test_explaining_does_not_wait_for_the_device(http, busy):
    with busy():
        assert http.post("/impasto/v1/memory", json=QUICK).json()["total_bytes"] > 0


def test_generate_streams_what_txt2img_returns(http):
    body = QUICK | {"n_iter": 2, "override_settings": {"show_progress_every_n_steps": 1}}
    events = lines(http.post("/impasto/v1/generate", json=body))
    made = [event for event in events if event["type"] == "picture"]
    assert [event["image"] for event in made] == http.post("/sdapi/v1/txt2img", json=body).json()["images"]
    assert [event["seed"] for event in made] == [7, 8]
    fractions = [event["fraction"] for event in events if event["type"] == "progress"]
    assert fractions == sorted(fractions) and fractions[-1] == 1
    assert {from_base64(event["image"]).size for event in events if event["type"] == "preview"} == {(8, 8)}
    assert events[-1]["type"] == "done"


def test_info_gives_a_models_usual_settings_and_the_limits(http):
    info = http.get("/impasto/v1/info", params={"model": "other"}).json()
    assert (info["model"]["name"], info["model"]["width"], info["model"]["steps"]) == ("more/other", 256, 20)
    assert (info["limits"]["steps"], info["limits"]["queue"]) == (500, 12)
