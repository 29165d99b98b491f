"""IP-Adapters: pictures as prompts. Their encoder and the adapter run once, and the UNet attends to the result."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from PIL import Image

from impasto.backends.base import Array
from impasto.checkpoints.checkpoint import Addon
from impasto.checkpoints.hashing import controlnet_hash
from impasto.checkpoints.loading import open_image_encoder, open_ip_adapter
from impasto.errors import RequestError
from impasto.families.common.clip_vision import seen_pixels, vision_inputs
from impasto.graph.builder import Rewrite
from impasto.models.clip import clip_vision
from impasto.models.config import ClipVisionConfig
from impasto.models.ip_adapter import (
    QUERY_TABLE,
    IPAdapterConfig,
    Layers,
    attending_to_pictures,
    image_gain_name,
    ip_adapter,
    keys_values_name,
)
from impasto.pipeline.checks import check_location, listed
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.conditioning.gains import GainSteering, Influence
from impasto.pipeline.denoiser import Denoiser, Role, Steer, Steering
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.read import on_white, read_picture
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.png_text.syntax import plain, title
from impasto.pipeline.request import IPAdapter, Request
from impasto.pipeline.stages import Prelude, Wiring
from impasto.tensors.stored import Floats, Tensors

MAX_ADAPTERS = 8
MAX_PICTURES = 16  # of one adapter
_ELONGATED = 1.2  # a picture whose sides differ by more gets a note
# The published encoders, by whether an adapter reads the pooled embedding, and its width.
_ENCODERS = {(True, 1024): "ViT-H", (False, 1280): "ViT-H", (True, 1280): "ViT-bigG", (False, 1664): "ViT-bigG"}


@dataclass(frozen=True)
class IPAdapterWiring(Wiring):
    number: int  # among the job's adapters, from 0
    layers: Layers
    keys: int  # of all its pictures

    title = "an IP-Adapter"

    def rewrite(self) -> Rewrite:
        return attending_to_pictures(self.number, self.layers, self.keys)


@dataclass(frozen=True, eq=False)
class ImagePrompt(Conditioner):
    number: int
    adapter: Addon[IPAdapterConfig]
    encoder: Addon[ClipVisionConfig]
    networks: tuple[str, str]  # the encoder's and the adapter's. Units with one file have one name for it
    pictures: tuple[Image.Image, ...]
    influence: Influence
    _made: list[Floats] = field(default_factory=list)  # `_keys_values`, which serve every pass and tile

    @property
    def tensors(self) -> Mapping[str, Tensors]:
        return dict(zip(self.networks, (self.encoder.tensors, self.adapter.tensors), strict=True))

    @property
    def wiring(self) -> Wiring:
        config = self.adapter.config
        return IPAdapterWiring(
            self.number, config.layers, len(self.pictures) * (config.tokens or self.encoder.config.tokens)
        )

    @property
    def suspect(self) -> str:
        return f"the IP-Adapter {self.adapter.name}"

    def preludes(self, size: tuple[int, int]) -> Sequence[Prelude]:
        pooled, vision = self.adapter.config.design == "plain", self.encoder.config
        return [
            Prelude(self.networks[0], clip_vision, (vision, pooled)),
            Prelude(self.networks[1], ip_adapter, (self.adapter.config, 1 if pooled else vision.tokens)),
        ]

    def prepare(self, context: PassContext) -> Steer:
        if not self._made:
            self._made.append(self._keys_values(context))
        return partial(self._start, context.backend.upload(self._made[0]), self.influence.gains(context.steps))

    def notes(self, size: tuple[int, int], steps: Sequence[int]) -> list[str]:
        name, cropped = self.adapter.name, any(max(each.size) > _ELONGATED * min(each.size) for each in self.pictures)
        return [f"{name} sees only the middle square of its picture."] * cropped + self.influence.notes(name, steps)

    def png_fields(self) -> Mapping[str, object]:
        model, encoder = (title(plain(each.name), controlnet_hash(each.path)) for each in (self.adapter, self.encoder))
        own = self.influence
        text = f"Model: {model}, Weight: {own.weight}, Guidance Start: {own.start}, Guidance End: {own.end}"
        return {f"IP-Adapter {self.number}": f"{text}, Images: {len(self.pictures)}, Image encoder: {encoder}"}

    def _keys_values(self, context: PassContext) -> Floats:
        """The prompt's and the negative's, as [2, tokens, c]. The negative's embedding or picture is zeros."""
        (encoding, adapting), vision = self.preludes(context.size), self.encoder.config

        def embedded(pixels: Floats) -> Floats:
            return context.run(encoding, vision_inputs(pixels, vision, self.encoder.tensors))["embedding"]

        seen = [seen_pixels(picture, vision) for picture in self.pictures]
        embeddings = list(map(embedded, seen))
        embeddings.append(0 * embeddings[0] if self.adapter.config.design == "plain" else embedded(0 * seen[0]))
        table = self.adapter.tensors.get(QUERY_TABLE)
        queries = {"queries": table.read().astype(np.float32)} if table else {}
        *own, blank = (context.run(adapting, {"embedding": each, **queries})["keys_values"] for each in embeddings)
        return np.concatenate([np.concatenate([each, blank]) for each in own], axis=1)

    def _start(self, keys_values: Array, gains: Sequence[float], denoiser: Denoiser) -> Steering:
        for call, runner in enumerate(denoiser.calls):
            rows = [int(role is Role.NEGATIVE) for role in denoiser.roles(call)] * denoiser.stage.images
            runner.write(keys_values_name(self.number), keys_values[rows])
        return GainSteering(image_gain_name(self.number), gains, denoiser)


def open_ip_adapters(request: Request, model: Model, source: Source | None, files: FileCache) -> list[Conditioner]:
    given, locations = listed(request.ip_adapter), listed(request.image_encoder)
    if not all(isinstance(each, IPAdapter) for each in given):
        raise RequestError(
            f"The ip_adapter must be an impasto.IPAdapter or a list of them, not {reprlib.repr(request.ip_adapter)}."
        )
    if max(len(given), len(locations)) > MAX_ADAPTERS:
        raise RequestError(f"At most {MAX_ADAPTERS} IP-Adapters and image encoders can be given. Use fewer.")
    if locations and not given:
        raise RequestError("An image encoder was given without an IP-Adapter. Add --ip-adapter FILE IMAGE.")
    for kind, location in (*(("IP-Adapter", each.model) for each in given), *(("image encoder", x) for x in locations)):
        check_location(kind, location)
    adapters = [files.open(open_ip_adapter, each.model, model.architecture) for each in given]
    offered = [files.open(open_image_encoder, location) for location in locations]
    encoders, prompts = [_encoder_for(adapter, offered) for adapter in adapters], list[Conditioner]()
    for number, (each, adapter, encoder) in enumerate(zip(given, adapters, encoders, strict=True)):
        if not 1 <= len(images := listed(each.image)) <= MAX_PICTURES:
            raise RequestError(f"An IP-Adapter takes 1 to {MAX_PICTURES} pictures, not {len(images)}.")
        pictures = tuple(on_white(read_picture(image, "IP-Adapter's picture")) for image in images)
        networks = f"image encoder {encoders.index(encoder) + 1}", f"ip-adapter {adapters.index(adapter) + 1}"
        influence = Influence.of(each, "IP-Adapter", "An IP-Adapter")
        prompts.append(ImagePrompt(number, adapter, encoder, networks, pictures, influence))
    return prompts


def _suits(encoder: ClipVisionConfig, adapter: IPAdapterConfig) -> bool:
    return adapter.image_width == (encoder.projection_width if adapter.design == "plain" else encoder.width)


def _encoder_for(
    adapter: Addon[IPAdapterConfig], offered: Sequence[Addon[ClipVisionConfig]]
) -> Addon[ClipVisionConfig]:
    if found := next((each for each in offered if _suits(each.config, adapter.config)), None):
        return found
    width = adapter.config.image_width
    known = _ENCODERS.get((adapter.config.design == "plain", width))
    needed = f"CLIP's {known} image encoder" if known else f"a CLIP image encoder whose embedding has {width} channels"
    other = f", and {offered[0].name} is another" if offered else ""
    raise RequestError(
        f"{adapter.name} needs {needed}{other}. "
        "Pass it with --image-encoder, or put it in a folder clip_vision within --models."
    )
