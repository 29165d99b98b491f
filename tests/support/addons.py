"""Small seeded ControlNets, TAESD and upscalers, as modules and as files. They are shared: do not change them."""

import inspect
import json
import re
import sys
from functools import cache
from importlib.util import find_spec, module_from_spec
from itertools import product
from pathlib import Path

import diffusers
import torch

from support.checkpoints import ldm_unet, scratch, write_tensors
from support.oracles import network_config, seeded_module, seeded_tensor
from support.shared import shared_file

# The distilled ControlNets of SDXL. Both keep the middle's projections, even around no layers.
SMALL_CONTROLNETS = {
    "small": {"down_block_types": ["DownBlock2D"] * 3, "transformer_layers_per_block": [0, 0, 0]},
    "mid": {
        "down_block_types": ["DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"],
        "transformer_layers_per_block": [0, 0, 1],
    },
}


def empty_controlnet(name, *, full=False, **changes):
    """For `seeded_pipeline(name, full=full)`, on the meta device."""
    if full:
        config = json.loads(shared_file("configs", f"controlnet-{name}", "config.json").read_text())
    else:
        known = inspect.signature(diffusers.ControlNetModel.__init__).parameters
        config = {key: value for key, value in network_config(name, "unet").items() if key in known}
        config["conditioning_embedding_out_channels"] = [8, 16, 16, 32]
    with torch.device("meta"):
        return diffusers.ControlNetModel.from_config(config | changes)


def seeded_controlnet(name, *, full=False, device="cpu", seed=0, **changes):
    module = seeded_module(empty_controlnet(name, full=full, **changes), "controlnet", device=device, seed=seed)
    for key, weight in module.controlnet_cond_embedding.named_parameters():
        if key.endswith("weight"):
            weight *= 2  # eight layers that each halve their input would leave the hint unheard
    return module


@cache
def tiny_controlnet(name, seed=0):
    return seeded_controlnet(name, seed=seed)


def ldm_controlnet(module):
    return {f"control_model.{key}": tensor.half().cpu() for key, tensor in ldm_unet(module).items()}


@cache
def controlnet_file(name, seed=0):
    return write_tensors(_path(f"control-{name}-{seed}.safetensors"), ldm_controlnet(tiny_controlnet(name, seed)))


@cache
def tiny_taesd():
    sizes = {"encoder_block_out_channels": [16] * 4, "decoder_block_out_channels": [16] * 4}
    with torch.device("meta"):
        module = diffusers.AutoencoderTiny(**sizes, num_encoder_blocks=[1, 2, 1, 2], num_decoder_blocks=[2, 1, 2, 1])
    seeded_module(module, "taesd")
    last = module.decoder.layers[-1]
    last.weight /= 4  # so that few pixels are clipped
    last.bias.fill_(0.5)
    return module


def original_taesd(module, half):
    """The tensors of taesd_decoder.pth, whose first layer is the clamp, or of taesd_encoder.pth."""
    clamp = [torch.nn.Tanh()] if half == "decoder" else []
    return dict(torch.nn.Sequential(*clamp, *getattr(module, half).layers).state_dict())


@cache
def taesd_file():
    """Both halves, under diffusers' names."""
    return write_tensors(_path("taesd.safetensors"), tiny_taesd().state_dict())


def spandrel_architecture(name):
    """ESRGAN or Compact. Spandrel's own __init__ imports every architecture, and so torchvision: it is not run."""
    if "spandrel" not in sys.modules:
        sys.modules["spandrel"] = module_from_spec(find_spec("spandrel"))
    return getattr(__import__(f"spandrel.architectures.{name}", fromlist=[name]), f"{name}Arch")()


@cache
def upscaler_tensors(kind="realesrgan", scale=4, channels=16, blocks=2):
    """`kind` is a naming of RRDBNet (realesrgan, trunk, old) or compact. Real-ESRGAN unshuffles below 4x."""
    shapes = (
        _compact_shapes(scale, channels, blocks) if kind == "compact" else _rrdb_shapes(kind, scale, channels, blocks)
    )
    tensors = {key: seeded_tensor("upscaler", key, shape).float() for key, shape in shapes.items()}
    for key, tensor in tensors.items():
        if key.endswith("weight") and tensor.ndim == 1:
            tensor -= 0.75  # PReLU's slopes
        elif re.search(r"conv[1-5]\.(0\.)?weight", key) and "upconv" not in key:
            tensor *= 2  # a dense block's result is scaled down twice
        elif kind == "compact" and tensor.ndim == 4:
            tensor *= 1.35  # makes up for the PReLU, or little of the first layers would reach the last
    weight, bias = list(tensors.values())[-2:]
    weight /= 4  # so that few pixels are clipped
    bias.fill_(0 if kind == "compact" else 0.5)
    return tensors


@cache
def tiny_upscaler(kind="realesrgan", scale=4):
    """Spandrel's reading of `upscaler_file`: a module from [images, 3, height, width] in 0..1."""
    return spandrel_module(kind, upscaler_tensors(kind, scale))


def spandrel_module(kind, tensors):
    architecture = spandrel_architecture("Compact" if kind == "compact" else "ESRGAN")
    assert architecture.detect(tensors)
    return architecture.load(dict(tensors)).model.eval().requires_grad_(False)


@cache
def upscaler_file(kind="realesrgan", scale=4):
    """A .pth, wrapped as that kind's authors wrap it."""
    tensors, wrapper = upscaler_tensors(kind, scale), {"realesrgan": "params_ema", "compact": "params"}.get(kind)
    torch.save({wrapper: tensors} if wrapper else tensors, path := _path(f"{scale}x-{kind}.pth"))
    return path


def _path(name):
    return Path(scratch().name) / name


def _conv(name, outputs, inputs):
    return {f"{name}.weight": (outputs, inputs, 3, 3), f"{name}.bias": (outputs,)}


def _compact_shapes(scale, channels, blocks):
    shapes = {}
    for index in range(blocks + 1):
        shapes |= _conv(f"body.{2 * index}", channels, channels if index else 3)
        shapes[f"body.{2 * index + 1}.weight"] = (channels,)
    return shapes | _conv(f"body.{2 * blocks + 2}", 3 * scale**2, channels)


def _rrdb_shapes(kind, scale, channels, blocks):
    unshuffle = 4 // scale if kind == "realesrgan" else 1
    ups = range(1, (scale * unshuffle).bit_length())
    first, dense, *rest, last = {
        "realesrgan": [
            *("conv_first", "body.{}.rdb{}.conv{}", "conv_body"),
            *(*(f"conv_up{n}" for n in ups), "conv_hr", "conv_last"),
        ],
        "trunk": [
            *("conv_first", "RRDB_trunk.{}.RDB{}.conv{}", "trunk_conv"),
            *(*(f"upconv{n}" for n in ups), "HRconv", "conv_last"),
        ],
        "old": [
            *("model.0", "model.1.sub.{}.RDB{}.conv{}.0", f"model.1.sub.{blocks}"),
            *(*(f"model.{3 * n}" for n in ups), f"model.{3 * len(ups) + 2}", f"model.{3 * len(ups) + 4}"),
        ],
    }[kind]
    shapes = _conv(first, channels, 3 * unshuffle**2)
    for block, part, layer in product(range(blocks), (1, 2, 3), range(5)):
        shapes |= _conv(dense.format(block, part, layer + 1), 32 if layer < 4 else channels, channels + 32 * layer)
    for name in rest:
        shapes |= _conv(name, channels, channels)
    return shapes | _conv(last, 3, channels)
