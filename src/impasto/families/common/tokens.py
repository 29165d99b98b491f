"""What the T5 and Qwen encoders share: a folder's tokenizer, the look-up of tokens, and llama.cpp's conventions."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from impasto.errors import ModelError
from impasto.families.common.json_config import MAX_BYTES, JsonConfig
from impasto.families.common.key_names import Named, with_module
from impasto.families.common.validate import damaged
from impasto.families.text import Lookup
from impasto.tensors.files.tensor_file import FileTensor
from impasto.tensors.stored import StoredTensor
from impasto.text.vocabulary import Tokens, Vocabulary


def read_vocabulary(folder: Path, standard: Vocabulary) -> Vocabulary:
    """The tokenizer in a diffusers folder's subfolder, such as tokenizer_2. What it lacks comes from `standard`."""
    settings = JsonConfig(folder / "tokenizer_config.json", optional=True)
    special = JsonConfig(folder / "special_tokens_map.json", optional=True)
    vocabulary = replace(
        standard,
        pad_token=_content(settings.get("pad_token") or special.get("pad_token", standard.pad_token)),
        chat_template=_chat_template(folder, settings),
        pads_left=settings.get("padding_side") == "left",
    )
    if (folder / "tokenizer.json").is_file():
        return replace(vocabulary, path=folder / "tokenizer.json", added_tokens=())
    if (folder / "merges.txt").is_file() and (folder / "vocab.json").is_file():
        added = settings.get("added_tokens_decoder", {})
        if not isinstance(added, dict) or not all(map(str.isdecimal, added)):
            raise settings.refusal("added_tokens_decoder")
        tokens = tuple(_content(added[number]) for number in sorted(added, key=int))
        return replace(vocabulary, path=folder / "merges.txt", added_tokens=tokens or standard.added_tokens)
    return vocabulary


def _content(token: object) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _chat_template(folder: Path, settings: JsonConfig) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        try:
            if path.stat().st_size > MAX_BYTES:
                raise ModelError(f"{path} is larger than the limit for a config, {MAX_BYTES:,} bytes.")
            return path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(template := settings.get("chat_template"), str | None):
        raise settings.refusal("chat_template")
    return template


def embedded(table: StoredTensor, tokens: Tokens, length: int) -> Lookup:
    """The table's rows for the padded tokens, [1, length, width]."""
    ids = np.array(tokens.padded(length))
    if ids.max() >= table.shape[0]:
        raise ModelError(
            f"The text encoder knows {table.shape[0]:,} tokens, and the prompt has token {ids.max():,}. "
            "It was made for another vocabulary: use the model's diffusers folder, or its published text encoder."
        )
    distinct, places = np.unique(ids, return_inverse=True)
    return Lookup(table.read_rows(distinct).astype(np.float32), places[None])


def table_shape(tensors: Named, name: str, width: int) -> tuple[int, int]:
    """The shape that a token table has to have. Any count of rows will do."""
    return max((1, *tensors[name].shape[:1])) if name in tensors else 1, width


def from_llama_cpp(
    tensors: Named, blocks: tuple[str, str], layers: Mapping[str, str], ends: Mapping[str, str]
) -> Named:
    """Tensors under transformers' names. `blocks` is the list of layers in llama.cpp's naming and in transformers'."""
    pattern, renamed = re.compile(rf"{re.escape(blocks[0])}\.([0-9]+)\.(.+)"), {}
    for name, tensor in tensors.items():
        block = pattern.fullmatch(name)
        renamed[f"{blocks[1]}.{block[1]}.{with_module(block[2], layers)}" if block else with_module(name, ends)] = (
            tensor
        )
    return renamed


def gguf_setting(tensor: FileTensor, name: str, default: float) -> float:
    """A number that llama.cpp records under the architecture's name. It is float32 there, so 1e-6 needs rounding."""
    key = f"{tensor.file.metadata.get('general.architecture')}.{name}"
    if not 0 < (value := tensor.file.numbers.get(key, default)) < 1e12:
        raise damaged(f"its {key[:100]} is {value}")
    return float(f"{value:.7g}")
