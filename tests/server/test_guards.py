import httpx
import pytest
from support.serving import serving

from impasto.server.config import Access

FRIEND = "https://friend.example"
KEY = {"Authorization": "Bearer ann:sécret".encode()}


@pytest.fixture(scope="module")
def guarded():
    access = Access(("ann:sécret", "bob:a:b"), ("studio.example",), (FRIEND,))
    with serving(access=access) as (url, _), httpx.Client(base_url=url, trust_env=False, verify=False) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:7860", "Origin": "http://localhost:7860"}, 200),
        ({"Host": "[::1]:7860"}, 200),
        ({"Host": "host.docker.internal:7860"}, 200),
        ({"Host": "STUDIO.example", "Origin": "https://studio.example"}, 200),
        ({"Origin": FRIEND, "Sec-Fetch-Site": "cross-site"}, 200),
        ({"Host": "other.example:7860", "Origin": "http://other.example:7860"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": f"{FRIEND}.other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:7860", "Origin": "http://localhost:3000"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_other_sites_cannot_call(guarded, headers, status):
    assert guarded.post("/sdapi/v1/interrupt", headers=KEY | headers).status_code == status


def test_a_link_from_another_site_opens_the_page(guarded):
    response = guarded.get("/", headers=KEY | {"Sec-Fetch-Site": "cross-site"})
    assert response.status_code == 200
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]


def test_only_an_allowed_site_passes_the_browsers_preflight(guarded):
    for origin, allowed in ((FRIEND, FRIEND), ("https://other.example", None)):
        response = guarded.options(
            "/sdapi/v1/txt2img", headers={"Origin": origin, "Access-Control-Request-Method": "POST"}
        )
        assert response.headers.get("Access-Control-Allow-Origin") == allowed


def test_every_route_but_the_probes_needs_the_password(guarded):
    paths = (document := guarded.get("/openapi.json", auth=("bob", "a:b")).json())["paths"]
    assert document["security"] == [{name: []} for name in document["components"]["securitySchemes"]] != []
    assert [path for path, route in paths.items() if route.get("get", {}).get("security") == []] == [
        "/health",
        "/ready",
    ]
    assert {"/sdapi/v1/txt2img", "/v1/images/generations", "/impasto/v1/builds", "/metrics"} < paths.keys()
    streamed = paths["/impasto/v1/generate"]["post"]["responses"]
    assert (list(streamed), list(streamed["200"]["content"])) == (["200", "4XX"], ["application/x-ndjson"])
    assert guarded.head("/health").status_code == 200
    for path in (*paths, "/", "/openapi.json"):
        assert (guarded.get(path).status_code == 401) == (path not in ("/health", "/ready"))
    for wrong in ("Basic YW5uOndyb25n", "Basic !", "Bearer", "Bearer ann", "Digest ann"):
        response = guarded.get("/metrics", headers={"Authorization": wrong})
        assert (response.status_code, response.headers["WWW-Authenticate"][:5]) == (401, "Basic")
