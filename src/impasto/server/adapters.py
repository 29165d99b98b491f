"""IP-Adapters as clients send them, and the server's files for them and for controls."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.pipeline.checks import listed
from impasto.pipeline.conditioning.ip_adapter import MAX_ADAPTERS, MAX_PICTURES
from impasto.pipeline.request import IPAdapter
from impasto.server import pictures
from impasto.server.http_errors import RefusedError
from impasto.server.model_index import ModelEntry, ModelIndex

# A1111 keeps IP-Adapters among the ControlNets, and tells them apart by their names too.
_ADAPTER_NAME = re.compile("ip[-_ ]?adapter", re.IGNORECASE)
_CONTROL_LORA_NAME = re.compile("canny|depth", re.IGNORECASE)


class SentAdapter(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str
    image: Annotated[list[str], BeforeValidator(listed), Field(max_length=MAX_PICTURES, description="In base64.")]
    weight: float = 1
    start: float = 0
    end: float = 1


def adapter_entries(model_index: ModelIndex) -> list[ModelEntry]:
    among_controls = (entry for entry in model_index.entries("ControlNet") if _ADAPTER_NAME.search(entry.file))
    return [*model_index.entries("IP-Adapter"), *among_controls]


def control_names(checkpoint: Checkpoint, model_index: ModelIndex) -> list[str]:
    """The names of the files that may be controls for this checkpoint."""
    if checkpoint.architecture.needs_control:
        return [checkpoint.name]
    loras = model_index.entries("LoRA") if checkpoint.architecture.control_input else ()
    controls = [entry for entry in model_index.entries("ControlNet") if not _ADAPTER_NAME.search(entry.file)]
    return [entry.name for entry in (*controls, *(each for each in loras if _CONTROL_LORA_NAME.search(each.file)))]


def find_control(name: str, checkpoint: Checkpoint, model_index: ModelIndex, field: str) -> Path:
    """A ControlNet's file. For a model that reads a picture's latent, it is a LoRA's or the checkpoint's own."""
    if checkpoint.architecture.needs_control and name == checkpoint.name:
        return checkpoint.path
    lora = model_index.match("LoRA", name) if checkpoint.architecture.control_input else None
    path = (model_index.match("ControlNet", name) or lora or model_index.find("ControlNet", name, field)).path
    assert path is not None
    return path


def names_adapter(name: str, model_index: ModelIndex) -> bool:
    return bool(_ADAPTER_NAME.search(name) or model_index.match("IP-Adapter", name))


def open_adapters(sent: Sequence[SentAdapter], model_index: ModelIndex) -> list[IPAdapter]:
    if len(sent) > MAX_ADAPTERS:
        raise RefusedError(422, f"A request has at most {MAX_ADAPTERS} IP-Adapters. Send fewer.", field="ip_adapter")
    decoded = iter(pictures.decode_all([text for each in sent for text in each.image], "IP-Adapter's image"))
    adapters = []
    for each in sent:
        entry = model_index.match("ControlNet", each.model) or model_index.find("IP-Adapter", each.model, "ip_adapter")
        assert entry.path is not None
        images = [next(decoded) for _ in each.image]
        adapters.append(IPAdapter(entry.path, images, weight=each.weight, start=each.start, end=each.end))
    return adapters
