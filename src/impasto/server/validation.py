"""Checks a request as far as that goes without a device, so that a bad one never waits in the queue."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from random import Random
from typing import TypeVar

from cachetools import LRUCache

from impasto._files import stamp
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.sources import source_file
from impasto.errors import RequestError
from impasto.pipeline.model import Model
from impasto.pipeline.prepare import prepare_request
from impasto.pipeline.request import Request
from impasto.pipeline.sampling_pass import SamplingPass
from impasto.pipeline.settings import Settings
from impasto.pipeline.user_files import UserFiles
from impasto.server import config
from impasto.server.colours import ColourCorrection
from impasto.server.http_errors import RefusedError
from impasto.server.model_index import ModelChoice, ModelIndex
from impasto.server.tasks import GenerateTask, ModelRef, OutputOptions, PromptFolders, WarmTask
from impasto.text.lora_tags import written_tags
from impasto.text.prompts import MAX_CHARACTERS
from impasto.text.syntax import PromptSyntax

PROMPTS = ("prompt", "negative_prompt", "hires_prompt", "hires_negative_prompt")
_MOST_OPEN = 8

T = TypeVar("T")


@dataclass(frozen=True)
class ParsedRequest:
    """A client's request in the pipeline's terms."""

    choice: ModelChoice
    request: Request
    output: OutputOptions = field(default_factory=OutputOptions)
    notes: tuple[str, ...] = ()
    corrects_colours: bool = False


class RequestValidator:
    """Checks requests. Its methods read files and pictures, so they are called on its own thread, through `run`."""

    def __init__(self, model_index: ModelIndex) -> None:
        self.model_index = model_index
        self._user_files = lru_cache(1)(UserFiles)
        self._opened: LRUCache[ModelRef, tuple[Checkpoint, Hashable]] = LRUCache(_MOST_OPEN)
        self._thread = ThreadPoolExecutor(1, "impasto-validator")  # one thread, since UserFiles is not thread-safe

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def checkpoint(self, choice: ModelChoice) -> Checkpoint:
        return self._open(choice)[1]

    def validate(self, parsed: ParsedRequest) -> GenerateTask:
        model_ref, checkpoint = self._open(parsed.choice)
        folders = self._folders()
        _check_prompts(parsed.request, folders, checkpoint.architecture.syntax)
        prepared = prepare_request(parsed.request, checkpoint, self._user_files(*folders, model_ref.models))
        settings = prepared.settings
        _check_limits(settings)
        for index in settings.canvas.passes:
            SamplingPass(Model.of(checkpoint), settings, index)  # some schedules limit the steps
        output = parsed.output
        if parsed.corrects_colours and settings.source:
            output = replace(output, colours=ColourCorrection.of(settings.source), recorded={"Color correction": True})
        if (vae := parsed.choice.vae) and vae.path:
            output = replace(output, recorded={**output.recorded, "VAE": vae.file})
        return GenerateTask(
            model_ref=model_ref,
            request=_settled(parsed.request, settings),
            output=output,
            count=settings.count,
            sizes=tuple(settings.sizes[index] for index in settings.canvas.passes),
            output_size=settings.output_size,
            rows=prepared.rows,
            key=None if prepared.key is prepared or settings.count > settings.batch_size else prepared.key,
            folders=folders,
            model=parsed.choice.model.file,
            channels=checkpoint.architecture.vae.pixel_channels,
        )

    def warming(self, choice: ModelChoice) -> WarmTask:
        return WarmTask(self._open(choice)[0], self._folders())

    def _folders(self) -> PromptFolders:
        return PromptFolders(self.model_index.folders("LoRA"), self.model_index.folders("embedding"))

    def _open(self, choice: ModelChoice) -> tuple[ModelRef, Checkpoint]:
        """The checkpoint, and a reference whose version also covers the parts that were found for it."""
        named = self.model_index.reference(choice)
        if (known := self._opened.get(named)) is None or known[1] != _part_stamps(known[0]):
            checkpoint = named.open()
            known = self._opened[named] = checkpoint, _part_stamps(checkpoint)
        return replace(named, version=hash((named.version, known[1]))), known[0]


def _settled(request: Request, settings: Settings) -> Request:
    variation_seed = settings.variation.seed if settings.variation else None
    return replace(request, seed=settings.seed, variation_seed=variation_seed, count=settings.count)


def _part_stamps(checkpoint: Checkpoint) -> Hashable:
    return tuple(stamp(file.path) for file in map(source_file, checkpoint.tensors.values()) if file)


def check_size(width: int, height: int) -> None:
    if width * height > config.MAX_PIXELS:
        raise RefusedError(422, f"{width}x{height} is above this server's {config.MAX_PIXELS:,} pixels. Ask for less.")


def _check_prompts(request: Request, folders: PromptFolders, syntax: PromptSyntax) -> None:
    """Refuse an overlong negative prompt even if it is not used, and a tag with no folder in the server's terms."""
    for keyword in PROMPTS:
        if (length := len(getattr(request, keyword) or "")) > MAX_CHARACTERS:
            name = keyword.replace("hires", "hr")
            raise RefusedError(422, f"{name} has {length:,} characters. Shorten it to {MAX_CHARACTERS:,}.", field=name)
    if not folders.loras and (tags := written_tags(syntax.resolve(request.prompt, Random(request.seed))[0])):
        text = f"The server has no LoRAs. Drop {tags[0][:200]}, or put its file in a folder Lora within --models."
        raise RefusedError(422, text, field="prompt")


def _check_limits(settings: Settings) -> None:
    check_size(*settings.sizes[-1])
    counts = {
        "steps": (max(settings.steps, settings.hires_steps), config.MAX_STEPS),
        "images in a batch": (settings.batch_size, config.MAX_BATCH_SIZE),
        "images": (settings.count, config.MAX_IMAGES),
    }
    width, height = settings.output_size
    counts["pixels in all"] = (settings.count * width * height, config.MAX_TOTAL_PIXELS)
    for what, (asked, most) in counts.items():
        if asked > most:
            raise RequestError(f"The request has {asked:,} {what}, and this server takes {most:,}. Ask for fewer.")
