"""The conditioners that a request can ask for."""

from collections.abc import Callable

from impasto.pipeline.conditioning.base import Conditioner
from impasto.pipeline.conditioning.controls import open_controls
from impasto.pipeline.conditioning.freeu import open_freeu
from impasto.pipeline.conditioning.inpainting import open_inpainting
from impasto.pipeline.conditioning.ip_adapter import open_ip_adapters
from impasto.pipeline.conditioning.perturbed import open_perturbed
from impasto.pipeline.conditioning.reference import open_references
from impasto.pipeline.conditioning.step_cache import open_step_cache
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.request import Request

# Each looks at the request, and gives its conditioners if the request asks for any.
OPENERS: list[Callable[[Request, Model, Source | None, FileCache], list[Conditioner]]] = [
    open_inpainting,
    open_controls,
    open_ip_adapters,
    open_references,
    open_perturbed,
    open_freeu,
    open_step_cache,
]
