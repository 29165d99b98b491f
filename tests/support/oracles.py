"""The real diffusers and transformers classes, with seeded weights that do not hide bugs.

Default initialisation leaves norm gains at one, biases at zero and deep blocks almost silent. Here every matrix keeps
the variance of its input, and every gain and bias is random. All values are exact in float16. A tensor depends only on
its name, its shape, the seed and the kind of device that drew it.

Tiny models follow the conventions that a single file relies on (32 groups, the family's heads) and need no reference
data. Their native size is 64 pixels. Full-size ones are built from the published configs.
"""

import gzip
import json
import math
import zlib
from functools import cache
from importlib.resources import files

import diffusers
import torch
import transformers

from impasto.tensors.stored import ArrayTensor
from support.shared import shared_file

FAMILIES = {"sd15": "sd1", "sd21": "sd2", "sdxl": "sdxl", "lcm": "sd1", "ssd-1b": "sdxl", "bk-sdm": "sd1"}
FAMILIES |= {"sdxl-refiner": "sdxl", "sd15-inpaint": "sd1", "sd2-inpaint": "sd2", "sdxl-inpaint": "sdxl"}

_DOWN, _CROSS_DOWN, _UP, _CROSS_UP = "DownBlock2D", "CrossAttnDownBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"
_SD15_UNET = {
    "sample_size": 8,
    "block_out_channels": [64, 128, 128],
    "down_block_types": [_CROSS_DOWN, _CROSS_DOWN, _DOWN],
    "up_block_types": [_UP, _CROSS_UP, _CROSS_UP],
    "layers_per_block": 1,
    "attention_head_dim": 8,
    "cross_attention_dim": 128,
}
_SDXL_UNET = _SD15_UNET | {
    "block_out_channels": [64, 64, 128],
    "down_block_types": [_DOWN, _CROSS_DOWN, _CROSS_DOWN],
    "up_block_types": [_CROSS_UP, _CROSS_UP, _UP],
    "attention_head_dim": [1, 1, 2],
    "transformer_layers_per_block": [1, 1, 2],
    "use_linear_projection": True,
    "cross_attention_dim": 192,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 96 + 6 * 8,
}
_SD21_UNET = _SD15_UNET | {"attention_head_dim": [1, 2, 2], "use_linear_projection": True}
_TINY_UNETS = {
    "sd15": _SD15_UNET,
    "sd21": _SD21_UNET,
    "sdxl": _SDXL_UNET,
    "sd15-inpaint": _SD15_UNET | {"in_channels": 9},
    "sd2-inpaint": _SD21_UNET | {"in_channels": 9},
    "sdxl-inpaint": _SDXL_UNET | {"in_channels": 9},
    "sdxl-refiner": _SDXL_UNET
    | {
        "down_block_types": [_DOWN, _CROSS_DOWN, _DOWN],
        "up_block_types": [_UP, _CROSS_UP, _UP],
        "cross_attention_dim": 128,
        "projection_class_embeddings_input_dim": 96 + 5 * 8,
    },
    "lcm": _SD15_UNET | {"time_cond_proj_dim": 32},
    "ssd-1b": _SDXL_UNET
    | {
        "layers_per_block": 2,
        "transformer_layers_per_block": [[1], [1, 2], [2, 1]],
        "reverse_transformer_layers_per_block": [[1, 1, 3], [2, 1, 1], 1],
        "mid_block_type": "UNetMidBlock2D",
    },
    "bk-sdm": _SD15_UNET
    | {"down_block_types": [_CROSS_DOWN] * 3, "up_block_types": [_CROSS_UP] * 3, "mid_block_type": None},
}
_TINY_VAE = {
    "block_out_channels": [32, 32, 64, 64],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "sample_size": 64,
}
_TINY_CLIP = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "projection_dim": 96,
    "hidden_act": "gelu",
}
_PUBLISHED = {"sd21": "sd21-v", "sdxl": "sdxl-base", "ssd-1b": "sdxl-base", "lcm": "lcm-dreamshaper-v7"}
_PUBLISHED |= {"bk-sdm": "sd15"}
_SSD_1B = {
    "transformer_layers_per_block": [[1], [2, 2], [4, 4]],
    "reverse_transformer_layers_per_block": [[4, 4, 10], [2, 1, 1], 1],
    "mid_block_type": "UNetMidBlock2D",
}


def network_names(name):
    if name == "sdxl-refiner":
        return ("unet", "vae", "text_encoder_2")
    return ("unet", "vae", "text_encoder", *(["text_encoder_2"] if FAMILIES[name] == "sdxl" else []))


def network_config(name, network, *, full=False):
    family = FAMILIES[name]
    if full:
        folder = "bk-sdm-tiny" if (name, network) == ("bk-sdm", "unet") else _PUBLISHED.get(name, name)
        config = json.loads(shared_file("configs", folder, network, "config.json").read_text())
        return config | (_SSD_1B if (name, network) == ("ssd-1b", "unet") else {})
    if network == "unet":
        return _TINY_UNETS[name]
    if network == "vae":
        return _TINY_VAE | {"scaling_factor": 0.13025 if family == "sdxl" else 0.18215}
    if network == "text_encoder_2" or family == "sd2":
        return _TINY_CLIP
    narrow = {"hidden_size": 64, "num_attention_heads": 1} if family == "sdxl" else {}
    return _TINY_CLIP | {"hidden_act": "quick_gelu"} | narrow


def empty_network(name, network, *, full=False, **changes):
    """On the meta device: it has shapes and no memory. `changes` are made to its config."""
    config = network_config(name, network, full=full) | changes
    with torch.device("meta"):
        if network in ("unet", "vae"):
            return (diffusers.AutoencoderKL if network == "vae" else diffusers.UNet2DConditionModel).from_config(config)
        model = transformers.CLIPTextModel if network == "text_encoder" else transformers.CLIPTextModelWithProjection
        return model(transformers.CLIPTextConfig(**config))


def plain_state(module):
    """A module's tensors under the names that the graphs use."""
    return {key.removeprefix("text_model."): tensor for key, tensor in module.state_dict().items()}


def seeded_tensor(network, key, shape, *, seed=0, device="cpu"):
    """In float16."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {network} {key}".encode()))
    values = torch.empty(tuple(shape), device=device)
    if len(shape) == 1:
        return values.normal_(0 if key.endswith("bias") else 1, 0.2, generator=generator).half()
    spread = 0.5 if key.startswith("embeddings.") else math.prod(shape[1:]) ** -0.5
    if key == "decoder.conv_out.weight":
        spread *= 0.6  # so that few pixels are clipped
    return values.normal_(0, spread, generator=generator).half()


def seeded_network(name, network, *, full=False, device="cpu", dtype=torch.float32, seed=0, **changes):
    """`network` is unet, vae, text_encoder or text_encoder_2. `changes` are made to its config."""
    module = empty_network(name, network, full=full, **changes)
    return seeded_module(module, network, device=device, dtype=dtype, seed=seed)


def seeded_module(module, network, *, device="cpu", dtype=torch.float32, seed=0):
    """Fills a module, which may be on the meta device."""
    state = {
        key: seeded_tensor(network, key.removeprefix("text_model."), empty.shape, seed=seed, device=device).to(dtype)
        for key, empty in module.state_dict().items()
    }
    module.load_state_dict(state, assign=True)
    for part in module.modules():
        if hasattr(part, "position_ids"):  # a buffer that is not in the state
            part.position_ids = torch.arange(77, device=device)[None]
    return module.eval().requires_grad_(False)


@cache
def clip_tokenizer(pad_token="<|endoftext|>"):
    lines = gzip.decompress(files("impasto.text").joinpath("clip_merges.txt.gz").read_bytes()).decode().split("\n")
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    symbols = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    words = [*symbols, *(f"{s}</w>" for s in symbols), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    assert len(words) == 49408
    vocabulary = {word: index for index, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token=pad_token, model_max_length=77)


def seeded_pipeline(name, *, full=False, device="cpu", dtype=torch.float32, seed=0):
    """A diffusers pipeline for a name in FAMILIES, with the Euler scheduler (LCM's own for lcm). sd21 predicts v."""
    family = FAMILIES[name]
    parts = {
        network: seeded_network(name, network, full=full, device=device, dtype=dtype, seed=seed)
        for network in network_names(name)
    }
    parts["tokenizer"] = clip_tokenizer("!") if family == "sd2" else clip_tokenizer()
    parts["scheduler"] = (diffusers.LCMScheduler if name == "lcm" else diffusers.EulerDiscreteScheduler)(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction" if name == "sd21" else "epsilon",
        steps_offset=1,
    )
    task = "Inpaint" if name.endswith("inpaint") else ""
    if name == "sdxl-refiner":
        task = "Img2Img"
        parts |= {"text_encoder": None, "tokenizer": None}
        parts |= {"requires_aesthetics_score": True, "force_zeros_for_empty_prompt": False}
    if family == "sdxl":
        kind = getattr(diffusers, f"StableDiffusionXL{task}Pipeline")
        pipeline = kind(**parts, tokenizer_2=clip_tokenizer("!"), add_watermarker=False)
    else:
        kind = getattr(
            diffusers, "LatentConsistencyModelPipeline" if name == "lcm" else f"StableDiffusion{task}Pipeline"
        )
        pipeline = kind(**parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def tensors_of(module, dtype=None):
    """A module's weights as in-memory Tensors; `dtype` is torch's float32 or float16."""
    return {key: ArrayTensor(tensor.to("cpu", dtype).numpy()) for key, tensor in plain_state(module).items()}
