"""Reading Qwen-VL's vision tower, from the encoder's own file or from llama.cpp's mmproj file."""

import math
import re
from dataclasses import replace

from impasto.errors import ModelError
from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline
from impasto.families.common.qwen import VISION
from impasto.families.common.tokens import table_shape
from impasto.families.common.validate import (
    MAX_LAYERS,
    Network,
    UnusableError,
    checked,
    damaged,
    require_divisible,
    require_known,
    require_within,
    shapes_of,
)
from impasto.families.parts import PartFinder, Wanted
from impasto.graph.builder import Builder
from impasto.models.qwen import QwenConfig
from impasto.models.qwen_vision import HEADS, POSITION_TABLE, TowerConfig, tower
from impasto.tensors.files.tensor_file import TensorFile

QWEN3_VL_8B_TOWER = TowerConfig(1152, 4304, 27, 16, 4096, third=True, deep=(8, 16, 24))
QWEN25_VL_7B_TOWER = TowerConfig(1280, 3420, 32, 14, 3584, third=False)

_DEEP = {24: (5, 11, 17), 27: QWEN3_VL_8B_TOWER.deep}  # by the count of blocks, as the published configs have them
_FILTERS = ("visual.patch_embed.proj.weight", "visual.patch_embed.second.weight")
_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_out": "attn.proj"}
_BLOCK |= {f"attn_{name}": f"attn.{name}" for name in ("q", "k", "v", "qkv")}
_ENDS = {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed"}
# llama.cpp's names in Qwen3-VL, and in Qwen2.5-VL.
_THIRD = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_THIRD |= {"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
_SECOND = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_SECOND |= {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"}


def find_tower(encoder: Network[QwenConfig], parts: PartFinder) -> Network[TowerConfig] | None:
    """The encoder's own tower, or an mmproj file's. A model draws from text without one."""
    if own := {name: tensor for name, tensor in encoder.spare.items() if name.startswith(VISION)}:
        try:
            return _checked(own)
        except UnusableError as error:
            raise ModelError(f"{next(iter(own.values())).file.path.name}: {error}") from None
    wanted = _wanted_mmproj(encoder.config)
    if named := parts.given(wanted):
        return named
    try:
        return parts.find(wanted)
    except ModelError:
        return None


def _wanted_mmproj(text: QwenConfig) -> Wanted[Network[TowerConfig]]:
    def from_file(file: TensorFile) -> Network[TowerConfig] | None:
        last, third = file.tensors.get("mm.2.weight"), "v.position_embd.weight" in file.tensors
        fits = last and (last.shape[:1], third) == ((text.width,), text.head_norms)
        return _checked(_from_mmproj(file.tensors, third=third)) if fits else None

    published = "the mmproj file beside the text encoder's GGUF files, and only reference pictures need it"
    return Wanted(
        "text encoder", "its vision tower", published, "text_encoder", from_file, lambda _: None, ".*mmproj.*", ""
    )


def _from_mmproj(tensors: Named, *, third: bool) -> Named:
    layers = _BLOCK | _ENDS | (_THIRD if third else _SECOND)
    deep = sorted({int(match[1]) for name in tensors if (match := re.match(r"v\.deepstack\.([0-9]{1,2})\.", name))})

    def rename(name: str) -> str:
        module, _, parameter = name.rpartition(".")
        if name == "v.patch_embd.weight.1":
            return _FILTERS[1]
        if match := re.fullmatch(r"v\.(blk|deepstack)\.([0-9]{1,2})\.(.+)", module):
            path = f"blocks.{match[2]}" if match[1] == "blk" else f"deepstack_merger_list.{deep.index(int(match[2]))}"
            return f"{VISION}{path}.{layers.get(match[3], match[3])}.{parameter}"
        return f"{VISION}{layers.get(module, module)}.{parameter}"

    return {rename(name): tensor for name, tensor in tensors.items()}


def _checked(tensors: Named) -> Network[TowerConfig]:
    outline, third = Outline("vision tower", tensors), POSITION_TABLE in tensors
    require_within("blocks in the vision tower", blocks := outline.count("visual.blocks"), MAX_LAYERS)
    config = TowerConfig(
        width=outline.outputs("visual.patch_embed.proj"),
        hidden_width=outline.outputs("visual.blocks.0.mlp." + ("linear_fc1" if third else "up_proj")),
        blocks=blocks,
        patch=tensors[_FILTERS[0]].shape[-1],
        out_width=outline.outputs("visual.merger." + ("linear_fc2" if third else "mlp.2")),
        third=third,
        deep=_DEEP.get(blocks, ()) if third else (),
        frames_apart=_FILTERS[1] in tensors,
        heads_apart=outline.has("visual.blocks.0.attn.q"),
    )
    require_divisible("vision tower", config.width, 4 * HEADS, "quarters of a head")
    g = Builder()
    shapes = dict(shapes_of(g.graph(**{str(n): each for n, each in enumerate(tower(g, config, "", 1))})))
    if third:
        rows = math.isqrt(table_shape(tensors, POSITION_TABLE, config.width)[0]) ** 2
        shapes[POSITION_TABLE] = (rows, config.width)
    filters = {name: tensors[name] for name in _FILTERS if name in tensors}
    if wrong := next((each for name, each in filters.items() if each.size != math.prod(shapes[name])), None):
        raise damaged(f"{wrong.key} has shape {list(wrong.shape)}, which does not suit the vision tower")
    require_known("vision tower", tensors, shapes)
    flat = {name: replace(each, shape=shapes[name], strides=()) for name, each in filters.items()}
    return Network(config, checked("vision tower", shapes, {**tensors, **flat}) | filters)
