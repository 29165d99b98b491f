"""The user's files beside the checkpoint: where LoRAs and embeddings are looked for, and what is kept between jobs."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from impasto._files import Location, stamp, user_path
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.hashing import lora_hash, model_hash
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.checkpoints.model_folder import ModelFolder
from impasto.checkpoints.sidecars import means_own_vae
from impasto.checkpoints.usual_folders import Kind, folders_beside
from impasto.errors import RequestError
from impasto.pipeline.checks import check_location
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.request import UPSCALERS, Request
from impasto.tensors.stored import Tensors

Folders = Location | Sequence[Location] | None
_Patched = tuple[dict[str, Tensors], list[str]]
# The settings of a request that name a model, and the kind of each.
_NAMED: dict[str, Kind] = {
    "refiner": "checkpoint",
    "control": "ControlNet",
    "hires_upscaler": "upscaler",
    "taesd": "TAESD",
    "previewer": "TAESD",
}


class UserFiles:
    def __init__(self, lora_dir: Folders = None, embedding_dir: Folders = None, models: Location | None = None) -> None:
        """None stands for the usual folders under `models`, or else beside whichever checkpoint is in use."""
        self.models = ModelFolder.open(models)
        self.lora_folders = _folders("LoRA", lora_dir, self.models)
        self.embedding_folders = _folders("embedding", embedding_dir, self.models)
        self.cache = FileCache()
        self._patched: tuple[Checkpoint, Hashable, _Patched] | None = None
        self._hashes: dict[tuple[Path, Hashable], Future[str | None]] = {}

    def folders(self, kind: Literal["LoRA", "embedding"], checkpoint: Checkpoint) -> tuple[Path, ...]:
        given = self.lora_folders if kind == "LoRA" else self.embedding_folders
        return folders_beside(checkpoint.path, kind) if given is None else given

    def open_checkpoint(self, model: Location | None, *, vae: Location | None = None, **options: Any) -> Checkpoint:
        """Open a checkpoint. It and its parts may be given by their names in the models folder."""
        model = self.models.locate("checkpoint", model)
        models = self.models.or_around(model)
        return open_checkpoint(model, vae=vae if means_own_vae(vae) else models.locate("VAE", vae), **options)

    def located(self, request: Request, checkpoint: Checkpoint) -> Request:
        """The request with a path in place of each name that stands for a model in the models folder."""
        models = self.models.or_around(checkpoint.path)

        def place(kind: Kind, given: Any) -> Any:
            if isinstance(given, list | tuple):
                return [place(kind, each) for each in given]
            if is_dataclass(given) and hasattr(given, "model"):
                return replace(given, model=models.locate(kind, given.model))  # type: ignore[type-var]
            return given if str(given).lower() in UPSCALERS else models.locate(kind, given)

        return replace(request, **{name: place(kind, getattr(request, name)) for name, kind in _NAMED.items()})

    def tensors(self, checkpoint: Checkpoint, loras: Sequence[LoraUse]) -> _Patched:
        """Each network's tensors with the LoRAs applied, and notes. Cached, so unchanged LoRAs cause no repacking."""
        key = [(use, stamp(use.path)) for use in loras]
        if self._patched is None or self._patched[0] is not checkpoint or self._patched[1] != tuple(key):
            patched, notes = apply_loras(checkpoint, loras)
            self._patched = checkpoint, tuple(key), (dict(patched.tensors), notes)
        return self._patched[2]

    def hashes(self, checkpoints: Sequence[Checkpoint], loras: Sequence[LoraUse]) -> dict[Path, Future[str | None]]:
        """Each file's hash by its path. A file's first hash takes seconds, so it is made meanwhile."""
        ways = {each.path: partial(model_hash, each) for each in checkpoints}
        ways |= {use.path: partial(lora_hash, use.path) for use in loras}
        stamps = {path: stamp(path, depth=0) for path in ways}
        self._hashes = {key: self._hashes.get(key) or _meanwhile(ways[key[0]]) for key in stamps.items()}
        return {path: future for (path, _), future in self._hashes.items()}

    def clear(self) -> None:
        self.cache.clear()
        self._patched, self._hashes = None, {}


def _folders(kind: Kind, given: Folders, models: ModelFolder) -> tuple[Path, ...] | None:
    if given is None:
        return models.folders(kind) or None
    named: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for folder in named:
        check_location(f"{kind} folder", folder)
        if not os.path.isdir(os.path.expanduser(folder)):  # noqa: PTH111, PTH112 (pathlib's fail on some names)
            raise RequestError(f"There is no folder {os.fspath(folder)[:300]}. Name the folder of your {kind}s.")
    return tuple(user_path(folder).absolute() for folder in named)


def _meanwhile(digest: Callable[[], str | None]) -> Future[str | None]:
    """The thread is a daemon so that Ctrl-C need not wait for it."""
    future: Future[str | None] = Future()

    def work() -> None:
        try:
            future.set_result(digest())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
