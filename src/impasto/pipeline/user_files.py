"""The user's files beside the checkpoint: where LoRAs and embeddings are looked for, and what is kept between jobs."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from cachetools import LRUCache

from impasto._files import Location, stamp, user_path
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.hashing import lora_hash, model_hash
from impasto.checkpoints.loading import open_checkpoint, open_image_encoder
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.checkpoints.model_folder import ModelFolder
from impasto.checkpoints.sidecars import means_own_vae
from impasto.checkpoints.sources import is_in_folder, source_file
from impasto.checkpoints.usual_folders import Kind, folders_beside
from impasto.errors import ModelError, RequestError
from impasto.pipeline.checks import check_location, listed
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.request import UPSCALERS, Control, IPAdapter, Request
from impasto.tensors.files.tensor_file import TensorFile
from impasto.tensors.stored import Tensors

Locations = Location | Sequence[Location] | None
_Patched = tuple[dict[str, Tensors], list[str]]
# The settings of a request that name a model, and the kind of each.
_NAMED: dict[str, Kind] = {
    "refiner": "checkpoint",
    "control": "ControlNet",
    "ip_adapter": "IP-Adapter",
    "image_encoder": "image encoder",
    "hires_upscaler": "upscaler",
    "taesd": "TAESD",
    "previewer": "TAESD",
}


@dataclass(frozen=True)
class JobHashes:
    """The hashes of one job's files. Asking for one waits until it is made."""

    futures: Mapping[Hashable, Future[str | None]]

    def are_made(self) -> bool:
        return all(future.done() for future in self.futures.values())

    def of(self, network: Tensors) -> str | None:
        future = self.futures.get(source_file(network))
        return future.result() if future else None

    def of_lora(self, path: Path) -> str | None:
        return self.futures[path].result()


class UserFiles:
    def __init__(
        self, lora_dir: Locations = None, embedding_dir: Locations = None, models: Location | None = None
    ) -> None:
        """None stands for the usual folders under `models`, or else beside whichever checkpoint is in use."""
        self.models = ModelFolder.open(models)
        self.lora_folders = _folders("LoRA", lora_dir, self.models)
        self.embedding_folders = _folders("embedding", embedding_dir, self.models)
        self.cache = FileCache()
        self._patched: LRUCache[Hashable, tuple[Checkpoint, _Patched]] = LRUCache(2)  # one for each pass
        self._hashes: dict[Hashable, Future[str | None]] = {}

    def folders(self, kind: Literal["LoRA", "embedding"], checkpoint: Checkpoint) -> tuple[Path, ...]:
        given = self.lora_folders if kind == "LoRA" else self.embedding_folders
        return folders_beside(checkpoint.path, kind) if given is None else given

    def open_checkpoint(
        self, model: Location | None, *, vae: Location | None = None, text_encoders: Locations = None, **options: Any
    ) -> Checkpoint:
        """Open a checkpoint. It and its parts may be given by their names in the models folder."""
        model = self.models.locate("checkpoint", model)
        models = self.models.or_around(model)
        vae = vae if means_own_vae(vae) else models.locate("VAE", vae)
        encoders = [models.locate("text encoder", each) for each in listed(text_encoders)]
        return open_checkpoint(model, vae=vae, text_encoders=encoders, models=models, **options)

    def located(self, request: Request, checkpoint: Checkpoint | None) -> Request:
        """The request with a path in place of each name that stands for a model in the models folder."""
        models = self.models.or_around(checkpoint.path if checkpoint else None)

        def place(kind: Kind, given: Any) -> Any:
            if isinstance(given, list | tuple):
                return [place(kind, each) for each in given]
            if isinstance(given, Control | IPAdapter):
                return replace(given, model=_unit_model(kind, given.model, checkpoint, models))
            return given if str(given).lower() in UPSCALERS else models.locate(kind, given)

        request = replace(request, **{name: place(kind, getattr(request, name)) for name, kind in _NAMED.items()})
        if request.ip_adapter and not request.image_encoder:
            request = replace(request, image_encoder=self._image_encoders(listed(request.ip_adapter), models))
        return request

    def _image_encoders(self, adapters: Sequence[Any], models: ModelFolder) -> list[Path]:
        """An encoder of each size that is in the models folder, or where the adapters' makers keep theirs."""
        places = [entry.path for entry in models.entries("image encoder") if entry.path]
        for model in (each.model for each in adapters if isinstance(each, IPAdapter)):
            if isinstance(model, str | os.PathLike):
                folder = user_path(model).absolute().parent
                places += filter(os.path.isdir, (folder / "image_encoder", folder.parent / "models" / "image_encoder"))
        found: dict[tuple[int, int], Path] = {}
        for path in places:
            with suppress(ModelError):  # people keep other designs there too, such as SigLIP
                config = self.cache.open(open_image_encoder, path).config
                found.setdefault((config.width, config.projection_width), path)
        return list(found.values())

    def tensors(self, checkpoint: Checkpoint, loras: Sequence[LoraUse]) -> _Patched:
        """Each network's tensors with the LoRAs applied, and notes. Cached, so unchanged LoRAs cause no repacking."""
        key = tuple((use, stamp(use.path)) for use in loras)
        if key not in self._patched or self._patched[key][0] is not checkpoint:
            for stale in [other for other, (owner, _) in self._patched.items() if owner is not checkpoint]:
                del self._patched[stale]
            patched, notes = apply_loras(checkpoint, loras)
            self._patched[key] = checkpoint, (dict(patched.tensors), notes)
        return self._patched[key][1]

    def hashes(self, networks: Iterable[Tensors], loras: Sequence[LoraUse]) -> JobHashes:
        """Start hashing a job's files. A file's first hash takes seconds, so it is made meanwhile.

        A network's hash is kept with the file as it was opened, so replacing the file does not change it.
        """
        files = (file for file in map(source_file, networks) if file and not is_in_folder(file))
        ways: dict[Hashable, Callable[[], str | None]] = {file: partial(_opened_hash, file) for file in files}
        ways |= {(use.path, stamp(use.path)): partial(lora_hash, use.path) for use in loras}
        self._hashes = {key: self._hashes.get(key) or _meanwhile(way) for key, way in ways.items()}
        return JobHashes({key[0] if isinstance(key, tuple) else key: each for key, each in self._hashes.items()})

    def clear(self) -> None:
        self.cache.clear()
        self._patched.clear()
        self._hashes = {}


def _unit_model(kind: Kind, given: Location, checkpoint: Checkpoint | None, models: ModelFolder) -> Location:
    """A control may also be a LoRA or the checkpoint itself, and A1111 keeps IP-Adapters among the ControlNets."""
    if checkpoint and checkpoint.architecture.needs_control and given == checkpoint.name:
        return checkpoint.path
    with suppress(ModelError):
        if kind == "IP-Adapter":
            given = models.locate("ControlNet", given)
        elif checkpoint and checkpoint.architecture.control_input:
            given = models.locate("LoRA", given)
    return models.locate(kind, given)


def _folders(kind: Kind, given: Locations, models: ModelFolder) -> tuple[Path, ...] | None:
    if given is None:
        return models.folders(kind) or None
    named = listed(given)
    for folder in named:
        check_location(f"{kind} folder", folder)
        if not os.path.isdir(user_path(folder)):  # noqa: PTH112 (pathlib's fails on some names)
            raise RequestError(f"There is no folder {os.fspath(folder)[:300]}. Name the folder of your {kind}s.")
    return tuple(user_path(folder).absolute() for folder in named)


def _opened_hash(file: TensorFile) -> str | None:
    """The hash of an open file, or None if its path has come to hold another."""
    with suppress(ModelError), file.opened():
        before = stamp(file.path)
        digest = model_hash(file.path)
        return digest if stamp(file.path) == before else None
    return None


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
