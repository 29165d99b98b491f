"""Routes of A1111's and OpenAI's that Impasto lacks. Each says what to do instead.

They answer 404, by which clients know that a feature is missing. OpenAI's client would repeat a request that got 501.
"""

from fastapi import APIRouter, Request

from impasto.server.http_errors import RefusedError

router = APIRouter(include_in_schema=False)

_WAYS_OUT = {
    ("/sdapi/v1/extra-batch-images",): "Send each picture to /sdapi/v1/extra-single-image.",
    ("/sdapi/v1/interrogate",): "It has no captioning model.",
    ("/sdapi/v1/create/{kind}", "/sdapi/v1/train/{kind}"): "It does not train.",
    ("/sdapi/v1/server-stop", "/sdapi/v1/server-restart", "/sdapi/v1/server-kill"): "Stop it with Ctrl-C.",
    ("/controlnet/detect",): "Send the picture with the module canny, or the finished map with none.",
    ("/v1/images/variations",): "Use /v1/images/edits.",
}


def _add(path: str, way_out: str) -> None:
    @router.api_route(path, methods=["GET", "POST"])
    async def refuse(request: Request) -> None:
        raise RefusedError(404, f"Impasto does not support {request.scope['path'][:100]}. {way_out}")


for _paths, _way_out in _WAYS_OUT.items():
    for _path in _paths:
        _add(_path, _way_out)
