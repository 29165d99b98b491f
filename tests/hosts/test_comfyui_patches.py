"""Patches with the names and contents of those of ComfyUI's PAG and FreeU nodes and of IPAdapter plus."""

from types import SimpleNamespace

import pytest
import torch
from support import ldm

optimized_attention = ldm.attention
PICTURE = [ldm.noise(2, 4, 2 * ldm.WIDTH, seed=seed) for seed in (1, 2)]


def perturbed_attention(q, k, v, options):
    return v


def ipadapter_attention(out, q, k, v, options, weight=1.0, **more):
    return weight[options["transformer_index"]] * optimized_attention(q, *PICTURE)


class Attn2Replace(SimpleNamespace):
    pass


def ip_adapter(**changes):
    settings = {"weight": {0: 0.5, 3: 2.0}, "sigma_start": 5.0, "sigma_end": 0.0} | changes
    return Attn2Replace(callback=[ipadapter_attention], kwargs=[settings])


class FreeU:
    @staticmethod
    def patch(scale_dict):
        return lambda: scale_dict


class FreeU_V2:
    @staticmethod
    def patch(scale_dict):
        return lambda: scale_dict


def replacing(layer, attention):
    layer.forward = lambda x, source: layer.to_out(attention(layer.to_q(x), layer.to_k(source), layer.to_v(source)))


def test_pag_and_an_ip_adapter_act_in_their_blocks_and_range(comfy):
    (x, time, context), oracle, patcher = ldm.inputs(), ldm.UNetModel(), comfy.node(comfy.plain)
    given = (x[[0, 0]], time[[0, 0]], context)  # one latent for both prompts
    patches = {("input", 1): ip_adapter(), ("output", 3, 0): ip_adapter(), ("middle", 1): ip_adapter()}
    replaced = {"attn1": {("middle", 0): perturbed_attention}, "attn2": patches}
    patcher.model_options["transformer_options"] = {"patches_replace": replaced, "cond_or_uncond": [1, 0]}
    early, late = comfy.sample(patcher, *((*given, None, {"sigmas": torch.tensor([each])}) for each in (9.0, 3.0)))
    replacing(oracle.middle_block[1].transformer_blocks[0].attn1, lambda q, k, v: v)
    assert ldm.error(early, oracle(*given)) < 1e-4 < ldm.error(early, ldm.merged(0)(*given)) / 10
    for block, weight in ((oracle.input_blocks[1], 0.5), (oracle.output_blocks[3], 2.0)):
        replacing(
            block[1].transformer_blocks[0].attn2,
            lambda q, k, v, weight=weight: ldm.attention(q, k, v) + weight * ldm.attention(q, *PICTURE),
        )
    assert ldm.error(late, oracle(*given)) < 1e-4 < ldm.error(late, early) / 100
    assert comfy.unet.calls == 0


@pytest.mark.parametrize("node", [FreeU, FreeU_V2])
def test_freeu_acts_where_the_backbone_has_its_widths(comfy, node):
    def joining(layer, given):
        """It gets the backbone and the skip side by side."""
        joined, time = given
        backbone, skip = joined.split([widths[layer], joined.shape[1] - widths[layer]], 1)
        strong, weak = scales[widths[layer]]
        spectrum = torch.fft.fft2(skip)
        spectrum[..., [0, 0, -1, -1], [0, -1, 0, -1]] *= weak
        if node is FreeU_V2:
            levels = [(each - each.min()) / (each.max() - each.min()) for each in backbone.mean(1, keepdim=True)]
            strong = 1 + (strong - 1) * torch.stack(levels)
        first, second = backbone.chunk(2, 1)
        return torch.cat([first * strong, second, torch.fft.ifft2(spectrum).real], 1), time

    given, oracle, patcher = ldm.inputs(), ldm.UNetModel(), comfy.node(comfy.plain)
    scales = {8 * ldm.WIDTH: (1.3, 0.7), 4 * ldm.WIDTH: (1.5, 0.2)}  # four times and twice the first layer's
    widths = {block[0]: share * ldm.WIDTH for block, share in zip(oracle.output_blocks, (4, 4, 4, 2), strict=True)}
    for layer in (layer for layer in widths if widths[layer] in scales):
        layer.register_forward_pre_hook(joining)
    patcher.model_options["transformer_options"] = {"patches": {"output_block_patch": [node.patch(scales)]}}
    assert ldm.error(comfy.sample(patcher, given), oracle(*given)) < 1e-4
    assert comfy.unet.calls == 0


@pytest.mark.parametrize(
    ("replaced", "reason"),
    [
        ({"attn1": {("middle", 0): ldm.attention}}, "the model is patched (attn1) by attention"),
        ({"attn2": {("input", 1): ip_adapter(mask=1)}}, "an IP-Adapter has a mask"),
    ],
)
def test_any_other_patch_is_named(comfy, caplog, replaced, reason):
    options = {"patches_replace": replaced, "cond_or_uncond": [0], "sigmas": torch.ones(1)}
    comfy.sample(comfy.node(comfy.plain), (*ldm.inputs(), None, options))
    assert comfy.unet.calls == 1
    assert f"because {reason}" in caplog.text
