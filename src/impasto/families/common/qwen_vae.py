"""Reading and writing the two Qwen VAEs, under Wan's names or diffusers'."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline
from impasto.families.common.validate import (
    MAX_BLOCKS,
    MAX_LEVELS,
    Network,
    UnusableError,
    checked,
    require_known,
    require_within,
    shapes_of,
)
from impasto.models.config import VaeConfig
from impasto.models.qwen_vae import FIXED, SHORTCUT_WIDTHS, QwenVaeConfig, fixed_weight, qwen_decoder, qwen_encoder
from impasto.tensors.files.tensor_file import FileTensor
from impasto.tensors.files.writing import TensorEntry, kept_entry
from impasto.tensors.stored import Tensors

# Only diffusers' configs hold these statistics, so a single file gets the published ones.
# fmt: off
QWEN_VAE = QwenVaeConfig((96, 192, 384, 384), latent_channels=16, mean=(
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632, -0.1922,
    -0.9497, 0.2503, -0.2921,
), deviation=(
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253,
    2.8251, 1.916,
))
QWEN_21_VAE = QwenVaeConfig((96, 192, 384, 768, 768), latent_channels=64, decoder_channels=(144, 288, 576, 1152, 1152),
                            shortcuts=True, pixel_channels=4, mean=(
    0.5126, 0.7721, -0.0631, 1.3506, -0.7855, -2.1025, -0.3458, 1.3722, 1.8873, -1.7177, -0.651, 0.2732, 0.7562,
    -0.6163, -1.0277, 3.8363, 2.021, 0.0472, 0.932, 2.0087, 2.4954, -0.1391, -1.4249, 1.8464, -0.5236, 1.2826,
    3.7046, -1.3035, 2.7286, -1.4518, -1.9036, -1.9955, -0.0342, -1.0265, -0.7636, 3.0555, 0.0746, -3.0751, -0.1076,
    1.7376, -1.0914, -1.9435, -0.2784, -1.368, 0.4809, -0.4433, 0.3764, 0.5729, -2.0595, 1.096, -1.326, -2.0211,
    -5.0179, 0.5275, 4.0162, 1.8505, 0.3026, 1.9373, 1.4937, 0.2632, 0.5547, -1.7121, -0.1562, 0.0304,
), deviation=(
    3.2001, 3.2936, 3.4321, 3.0091, 3.1061, 4.0379, 4.0705, 3.791, 3.0785, 3.65, 3.9308, 3.0904, 2.8778, 3.7675,
    3.732, 5.0756, 3.2864, 4.0397, 3.1317, 4.0443, 2.9249, 3.9454, 3.0988, 4.2489, 3.4896, 3.8513, 3.9323, 3.4719,
    3.7498, 4.283, 3.5694, 4.2467, 3.9037, 3.2947, 5.077, 3.5075, 3.27, 3.4767, 2.8063, 5.1125, 3.5327, 4.7833,
    3.1286, 4.1819, 3.8527, 3.8312, 3.5605, 4.3875, 3.9624, 4.0168, 3.5643, 4.055, 5.5614, 4.2963, 4.408, 3.4959,
    3.8747, 3.7608, 3.5735, 3.149, 3.7662, 3.6746, 3.4563, 3.8161,
))
# fmt: on
QWEN_VAE_CLASSES = ("AutoencoderKLQwenImage", "AutoencoderKLQwenImage21", "AutoencoderKLWan")

_MARKS = ("decoder.head.0.gamma", "decoder.norm_out.gamma")
_IN_TIME = r".+\.time_conv\.(weight|bias)"  # these layers act from the second frame on
_ENDS = {"quant_conv": "conv1", "post_quant_conv": "conv2"}
_HALF_ENDS = {"conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2"}
_RES_BLOCK = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
_RES_BLOCK["conv_shortcut"] = "shortcut"


class _FixedTensor(FileTensor):
    """A shortcut's weight, which is worked out and not read."""

    @property
    def is_contiguous(self) -> bool:
        return False  # so that nothing takes its bytes from the file

    def read_into(self, out: NDArray[Any]) -> None:
        out.reshape(self.shape)[...] = fixed_weight(self.key, self.shape)


def is_qwen_vae(tensors: Named) -> bool:
    return any(mark in tensors for mark in _MARKS)


def read_qwen_vae(found: Named, settings: JsonConfig | None = None) -> Network[VaeConfig]:
    tensors = {name.replace(".gamma", ".weight"): _for_one_frame(t) for name, t in _own_names(found).items()}
    config = _infer(Outline("VAE", tensors))
    published = QWEN_21_VAE if config.shortcuts else QWEN_VAE
    mean, deviation = published.mean, published.deviation
    if settings:
        settings.require({"patch_size": None})
        if config.shortcuts and settings.get("temperal_downsample") not in (None, [False, True, True, True]):
            raise settings.refusal("temperal_downsample")
        mean, deviation = _numbers(settings, "latents_mean", mean), _numbers(settings, "latents_std", deviation)
    if {len(mean), len(deviation)} != {config.latent_channels} or min(deviation) <= 0:
        raise UnusableError(
            f"the statistics of this VAE's {config.latent_channels} latent channels are not known. "
            "Use the VAE that was published with the model."
        )
    config = replace(config, mean=mean, deviation=deviation)
    shapes = shapes_of(qwen_decoder(config, 1, 1, 1), qwen_encoder(config, 1, config.scale, config.scale))
    used = checked("VAE", {name: shape for name, shape in shapes.items() if not name.startswith(FIXED)}, tensors)
    require_known("VAE", tensors, used, _IN_TIME)
    file = next(iter(used.values())).file
    fixed = {name: _FixedTensor(file, name, "F16", shapes[name], 0) for name in shapes if name not in used}
    return Network(config, used | fixed)


def qwen_vae_entries(tensors: Tensors, prefix: str) -> Iterator[TensorEntry]:
    """The VAE whole, as Wan's code has it, with what one frame does not use."""
    stored = [each for name, each in tensors.items() if isinstance(each, FileTensor) and not name.startswith(FIXED)]
    if not stored:
        return
    keys = {each.key for each in stored}
    own_prefix = next(each.key.partition("decoder.")[0] for each in stored if "decoder." in each.key)
    whole = {
        key.removeprefix(own_prefix): tensor
        for file in dict.fromkeys(each.file for each in stored)
        for key, tensor in file.tensors.items()
        if key in keys or re.fullmatch(re.escape(own_prefix) + _IN_TIME, key)
    }
    for name, tensor in _own_names(whole).items():
        shape = tensor.shape
        if len(shape) == 4 and not re.search(r"resample|to_qkv|proj|gamma", name):  # diffusers drops 2.1's time axis
            shape = (*shape[:2], 1, *shape[2:])
        yield kept_entry(prefix + name, shape, [tensor], spared=True)


def _infer(outline: Outline) -> QwenVaeConfig:
    shortcuts = outline.has("encoder.downsamples.0.downsamples.0.residual.2")
    layers, top = outline.count("encoder.downsamples"), outline.outputs("decoder.conv1")
    if shortcuts:
        blocks = outline.count("encoder.downsamples.0.downsamples") - 1
        firsts = [f"encoder.downsamples.{number}.downsamples.0" for number in range(layers)]
    else:
        blocks = next((n for n in range(layers) if outline.has(f"encoder.downsamples.{n}.resample.1")), layers)
        firsts = [f"encoder.downsamples.{index}" for index in range(0, layers, blocks + 1)]
    require_within("VAE levels", len(firsts), MAX_LEVELS)
    require_within("residual blocks in a level", blocks, MAX_BLOCKS)
    channels = tuple(outline.outputs(f"{first}.residual.2") for first in firsts)
    pixel_channels = outline.outputs("decoder.head.2")
    if pixel_channels not in (3, 4) or (shortcuts and channels != tuple(channels[0] * n for n in SHORTCUT_WIDTHS)):
        raise UnusableError("this VAE is of Wan's design, but neither of Qwen-Image's. Use the model's own.")
    return QwenVaeConfig(
        channels,
        blocks=blocks,
        latent_channels=outline.inputs("decoder.conv1"),
        decoder_channels=() if top == channels[-1] else tuple(max(2, n * top // channels[-1]) for n in channels),
        shortcuts=shortcuts,
        pixel_channels=pixel_channels,
    )


def _numbers(settings: JsonConfig, key: str, usual: tuple[float, ...]) -> tuple[float, ...]:
    values = settings.get(key, list(usual))
    if not isinstance(values, list) or not all(type(each) in (int, float) and abs(each) < 1e4 for each in values):
        raise settings.refusal(key)
    return tuple(values)


def _for_one_frame(tensor: FileTensor) -> FileTensor:
    """A filter's last slice in time, or a gain as a vector."""
    shape, strides = tensor.shape, tensor.strides
    if tensor.key.endswith(".gamma") and shape and tensor.size == shape[0]:
        return replace(tensor, shape=shape[:1], strides=strides[:1])
    if len(shape) != 5 or not tensor.size:
        return tensor
    first = tensor.first + (shape[2] - 1) * strides[2]
    return replace(tensor, shape=shape[:2] + shape[3:], strides=strides[:2] + strides[3:], first=first)


def _own_names(tensors: Named) -> Named:
    outline = Outline("VAE", tensors)
    nested = outline.count("encoder.down_blocks.0.resnets") > 0
    blocks = {
        "down": outline.count("encoder.down_blocks.0.resnets"),
        "up": outline.count("decoder.up_blocks.0.resnets"),
    }

    def place(side: str, level: str, index: int) -> str:
        if nested:
            return f"{side}samples.{level}.{side}samples.{index}"
        return f"{side}samples.{int(level) * (blocks[side] + 1) + index}"

    def rename(module: str) -> str:
        half, _, rest = module.partition(".")
        if match := re.fullmatch(r"mid_block\.(resnets|attentions)\.([01])\.(.+)", rest):
            path, layer = f"middle.{2 * int(match[2]) + (match[1] == 'attentions')}", match[3]
        elif match := re.fullmatch(r"(up|down)_blocks\.([0-9])\.(?:resnets\.([0-9])|\1sampler(?:s\.0)?)\.(.+)", rest):
            path, layer = place(match[1], match[2], int(match[3] or blocks[match[1]])), match[4]
        elif match := re.fullmatch(r"down_blocks\.([0-9]+)\.(.+)", rest):
            path, layer = f"downsamples.{match[1]}", match[2]
        else:
            return f"{half}.{_HALF_ENDS.get(rest, rest)}" if rest else _ENDS.get(half, half)
        return f"{half}.{path}.{_RES_BLOCK.get(layer, layer)}"

    split = ((*name.rpartition(".")[::2], tensor) for name, tensor in tensors.items())
    return {f"{rename(module)}.{parameter}": tensor for module, parameter, tensor in split}
