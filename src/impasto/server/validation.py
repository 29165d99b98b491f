"""Checks a request as far as that goes without a device, so that a bad one never waits in the queue."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TypeVar

from impasto._files import stamp
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.loading import open_checkpoint
from impasto.errors import RequestError
from impasto.pipeline.model import Model
from impasto.pipeline.prepare import prepare_request
from impasto.pipeline.request import Request, Settings
from impasto.pipeline.sampling_pass import SamplingPass
from impasto.pipeline.user_files import UserFiles
from impasto.server import config
from impasto.server.http_errors import RefusedError
from impasto.server.model_index import Collection, Entry
from impasto.server.tasks import Drawing, Finish, Folders, Weights
from impasto.text.lora_tags import written_tags
from impasto.text.prompts import MAX_CHARACTERS

_MOST_OPEN = 8

T = TypeVar("T")


@dataclass(frozen=True)
class Wish:
    """A client's request in the pipeline's terms."""

    model: Entry
    vae: Entry | None
    request: Request
    finish: Finish = field(default_factory=Finish)
    notes: tuple[str, ...] = ()


class Clerk:
    """It reads files and pictures, so its methods are called through `do`."""

    def __init__(self, collection: Collection) -> None:
        self.collection = collection
        self._library = lru_cache(1)(UserFiles)
        self._open = lru_cache(_MOST_OPEN)(_open)
        self._thread = ThreadPoolExecutor(1, "impasto-clerk")  # one, since a library is not for several

    async def do(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def checkpoint(self, model: Entry, vae: Entry | None = None) -> Checkpoint:
        return self._open(weights_of(model, vae))

    def check(self, wish: Wish) -> Drawing:
        weights = weights_of(wish.model, wish.vae)
        checkpoint = self._open(weights)
        folders = Folders(self.collection.folders("LoRA"), self.collection.folders("embedding"))
        _check_prompts(wish.request, folders)
        order = prepare_request(wish.request, checkpoint, self._library(*folders))
        settings = order.settings
        _check_limits(settings, wish.finish)
        for index in range(len(settings.sizes)):
            SamplingPass(Model.of(checkpoint), settings, index)  # some schedules limit the steps
        return Drawing(
            weights=weights,
            request=replace(wish.request, seed=settings.seed, count=settings.count),
            finish=replace(wish.finish, recorded={**wish.finish.recorded, "VAE": wish.vae.file})
            if wish.vae
            else wish.finish,
            count=settings.count,
            sizes=settings.sizes,
            chunks=tuple(map(len, order.sides)),
            key=None if order.key is order or settings.count > settings.batch_size else order.key,
            folders=folders,
        )


def weights_of(model: Entry, vae: Entry | None = None) -> Weights:
    paths = model.path, vae and vae.path
    return Weights(*paths, hash(tuple(stamp(path) for path in paths if path)))


def _open(weights: Weights) -> Checkpoint:
    return open_checkpoint(weights.model, vae=weights.vae)


def check_size(width: int, height: int) -> None:
    if width * height > config.MAX_PIXELS:
        raise RefusedError(422, f"{width}x{height} is above this server's {config.MAX_PIXELS:,} pixels. Ask for less.")


def _check_prompts(request: Request, folders: Folders) -> None:
    """For what the pipeline lets pass: a negative prompt that it does not read, and tags with nowhere to look."""
    for name in ("prompt", "negative_prompt"):
        if (length := len(getattr(request, name))) > MAX_CHARACTERS:
            raise RefusedError(422, f"{name} has {length:,} characters. Shorten it to {MAX_CHARACTERS:,}.", field=name)
    if not folders.loras and (tags := written_tags(request.prompt)):
        text = f"The server has no LoRAs. Drop {tags[0][:200]}, or put its file in a folder Lora within --models."
        raise RefusedError(422, text, field="prompt")


def _check_limits(settings: Settings, finish: Finish) -> None:
    check_size(*settings.sizes[-1])
    counts = {
        "steps": (max(settings.steps, settings.hires_steps), config.MAX_STEPS),
        "images in a batch": (settings.batch_size, config.MAX_BATCH_SIZE),
        "images": (settings.count, config.MAX_IMAGES),
    }
    width, height = finish.patch.whole.size if finish.patch else settings.sizes[-1]
    counts["pixels in all"] = (settings.count * width * height, config.MAX_TOTAL_PIXELS)
    for what, (asked, most) in counts.items():
        if asked > most:
            raise RequestError(f"The request has {asked:,} {what}, and this server takes {most:,}. Ask for fewer.")
