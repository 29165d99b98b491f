"""The Python API for enlarging pictures."""

from __future__ import annotations

import threading
from dataclasses import replace

import numpy as np
from PIL import Image

from impasto._files import Location
from impasto._units import parse_bytes
from impasto.backends.base import ConvMode
from impasto.checkpoints.checkpoint import Addon
from impasto.checkpoints.loading import open_upscaler
from impasto.checkpoints.model_folder import ModelFolder
from impasto.errors import ImpastoError, OutOfMemoryError, RequestError
from impasto.models.config import UpscalerConfig
from impasto.pipeline.checks import check_location, real
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.events import Note, OnEvent
from impasto.pipeline.fitting import SPILLING, spill_sizes
from impasto.pipeline.images.fill import without_alpha
from impasto.pipeline.images.read import MAX_PIXELS, GivenPicture, read_picture
from impasto.pipeline.images.save import KEPT_TEXTS
from impasto.pipeline.images.upscale import Size, enlarge, enlarged_pixels, upscaler_stages
from impasto.pipeline.stage_runner import StageRunner
from impasto.pipeline.stages import AuxNetwork, UpscalerStage
from impasto.runtime.executor import Executor
from impasto.runtime.planner import Planner
from impasto.runtime.usage import Limits, usage_of

MAX_SCALE = 16


class Upscaler:
    """One ESRGAN-family network on one device. Make it with `load`. Calls from several threads take turns."""

    def __init__(self, addon: Addon[UpscalerConfig], options: DeviceOptions, max_memory: int | None) -> None:
        backend = options.open()
        self.name, self.scale = addon.name, addon.config.scale
        self.device, self.precision = backend.device, options.precision_on(backend)
        if self.precision in backend.byte_types:  # it has no linear layers to round
            self.precision = backend.precisions[0]
        self._notes = options.notes
        self._network = AuxNetwork("upscaler", addon.config)
        self._executor = Executor(Planner(backend), {self._network.network: addon.tensors})
        self._max_memory, self._lock, self._busy, self._closed = max_memory, threading.RLock(), False, False

    @classmethod
    def load(
        cls,
        model: Location,
        *,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        conv: ConvMode = "auto",
        max_memory: int | str | None = None,
        models: Location | None = None,
    ) -> Upscaler:
        """The options are those of `Pipeline.load`."""
        check_location("upscaler", model)
        cap = None if max_memory is None else parse_bytes(str(max_memory))
        addon = open_upscaler(ModelFolder.open(models).locate("upscaler", model))
        return cls(addon, DeviceOptions(device, precision, threads, conv), cap)

    def upscale(
        self, image: GivenPicture, scale: float | None = None, *, on_event: OnEvent | None = None
    ) -> Image.Image:
        """Enlarge a picture, by default to the network's own scale. Transparency is kept, and enlarged with Lanczos."""
        picture = read_picture(image, "image")
        factor = real("scale", scale, 1, MAX_SCALE, default=self.scale)
        target = (int(picture.width * factor), int(picture.height * factor))
        stages = upscaler_stages(self._network, self.precision, picture.size, target)
        if (largest := max(enlarged_pixels(stages, picture.size), target[0] * target[1])) > MAX_PIXELS:
            raise RequestError(f"That would make {largest:,} pixels, and the most is {MAX_PIXELS:,}. Shrink the image.")
        report = on_event or (lambda event: None)
        for text in self._notes:
            report(Note(text))
        pixels = np.asarray(without_alpha(picture))
        with self._lock:
            if self._closed or self._busy:
                raise ImpastoError("This upscaler is closed." if self._closed else "An upscaler cannot call itself.")
            try:
                self._busy = True
                with self._executor.active():
                    stages, room = self._fit(stages, picture.size, largest, report)
                    for stage in stages:
                        pixels = enlarge(StageRunner(self._executor, room, report), stage, pixels)
            finally:
                self._busy = False
        result = Image.fromarray(pixels).resize(target, Image.Resampling.LANCZOS)
        if np.asarray(alpha := picture.getchannel("A")).min() < 255:
            result.putalpha(alpha.resize(target, Image.Resampling.LANCZOS))
        result.info = {key: picture.info[key] for key in KEPT_TEXTS if key in picture.info}
        result.info["postprocessing"] = (
            f"Postprocess upscale by: {factor:g}, Postprocess upscaler: {self.name}, Postprocess precision: "
            f"{self.precision}, Postprocess tile: {stages[0].width}x{stages[0].height}"
        )
        return result

    def close(self) -> None:
        with self._lock:
            if self._busy:
                raise ImpastoError("An upscaler cannot be closed from its own on_event. Raise there to stop it.")
            if not self._closed:
                with self._executor.active():
                    self._executor.release_all()
                    self._executor.backend.close()
                self._closed = True

    def __enter__(self) -> Upscaler:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fit(
        self, stages: list[UpscalerStage], size: Size, pixels: int, report: OnEvent
    ) -> tuple[list[UpscalerStage], int | None]:
        """The stages, spilling as little as fits, and the room for weights and arena."""
        limits, tried = Limits.of(self._executor, self._max_memory), []
        for largest in (None, *spill_sizes(self._executor, stages)):
            stages = [replace(stage, spill_above=largest) for stage in stages]
            tried.append(usage := usage_of(self._executor, stages, pixels))
            if limits.allow(usage):
                if largest:
                    report(Note(f"{limits.obstacle(tried[0])}, so {SPILLING}."))
                return stages, limits.room(usage)
        raise OutOfMemoryError(limits.refusal(size, min(tried, key=limits.distance)))
