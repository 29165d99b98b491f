"""The small seeded Qwen VAEs and Qwen-VL encoders that several families share."""

from functools import cache

import diffusers
import torch
import transformers
from transformers.initialization import no_init_weights

from support.oracles import seeded_module, seeded_tensor
from support.text_encoders import QWEN_SIZES

_VISION = {"hidden_size": 64, "intermediate_size": 40, "num_heads": 16}


@cache
def qwen_vae(version=1, *, full=False):
    """Qwen-Image's, or with version 2 that of Qwen-Image 2.1. Shared between tests, so not to be changed."""
    kind = diffusers.AutoencoderKLQwenImage if version == 1 else diffusers.AutoencoderKLQwenImage21
    small = {"num_res_blocks": 1} | ({"base_dim": 8} if version == 1 else {"base_dim": 4, "decoder_base_dim": 8})
    vae = kind() if full else kind(**small)
    for key, tensor in seeded_module(vae, "vae").state_dict().items():
        if key.endswith("gamma"):
            tensor.copy_(seeded_tensor("vae", key, tensor.shape[:1]).reshape(tensor.shape))
        elif tensor.shape[2:] == (3, 3, 3):  # one frame meets a third of such a filter
            tensor.mul_(1.75)
    return vae


def seeded_qwen3_vl(vision_blocks=1, **changes):
    """transformers' Qwen3VLForConditionalGeneration. `changes` are to the sizes of its text layers."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = QWEN_SIZES | {"rope_parameters": rope} | changes
    vision = _VISION | {"depth": vision_blocks, "out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    return _seeded(transformers.Qwen3VLForConditionalGeneration, config)


def seeded_qwen25_vl():
    """A file does not show the size of this design's heads, so it has one of the published size."""
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = QWEN_SIZES | {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
    text |= {"num_hidden_layers": 2, "rope_parameters": rope, "rms_norm_eps": 1e-6}
    vision = _VISION | {"depth": 8, "out_hidden_size": 128, "fullatt_block_indexes": [7]}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return _seeded(transformers.Qwen2_5_VLForConditionalGeneration, config)


def _seeded(kind, config):
    with no_init_weights():
        model = kind(config)
    seeded_module(model.model, "qwen")
    model.lm_head = torch.nn.Identity()
    return model.eval()
