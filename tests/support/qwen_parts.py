"""The small seeded Qwen VAEs and Qwen-VL encoders that several families share."""

from functools import cache

import diffusers
import torch
import transformers

from support.oracles import seeded_module, seeded_tensor
from support.text_encoders import QWEN_SIZES


@cache
def qwen_vae(version=1):
    """Qwen-Image's, or with version 2 that of Qwen-Image 2.1. Shared between tests, so not to be changed."""
    if version == 1:
        vae = diffusers.AutoencoderKLQwenImage(base_dim=8, num_res_blocks=1)
    else:
        vae = diffusers.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=8, num_res_blocks=1)
    for key, tensor in seeded_module(vae, "vae").state_dict().items():
        if key.endswith("gamma"):
            tensor.copy_(seeded_tensor("vae", key, tensor.shape[:1]).reshape(tensor.shape))
        elif tensor.shape[2:] == (3, 3, 3):  # one frame meets a third of such a filter
            tensor.mul_(1.75)
    return vae


def seeded_qwen3_vl(**changes):
    """transformers' Qwen3VLForConditionalGeneration. `changes` are to the sizes of its text layers."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    text = QWEN_SIZES | {"rope_parameters": rope, "tie_word_embeddings": True} | changes
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "num_position_embeddings": 16}
    vision |= {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [0, 1]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
    return _seeded(transformers.Qwen3VLForConditionalGeneration, config)


def _seeded(kind, config):
    with transformers.initialization.no_init_weights():
        model = kind(config)
    seeded_module(model.model, "qwen")
    model.lm_head = torch.nn.Identity()
    return model.eval()
