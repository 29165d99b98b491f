"""One call of a network, as a graph with its inputs and as the same call of the diffusers or transformers module."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from diffusers import LatentConsistencyModelPipeline

from impasto.graph.graph import Graph
from impasto.models.clip import POSITION_TABLE, TOKEN_TABLE, clip
from impasto.models.controlnet import adding_residuals, controlnet, gain_name, hint_encoder, residual_name
from impasto.models.embeddings import guidance_embedding, timestep_embedding
from impasto.models.tiny_vae import soft_clamp, tiny_decoder, tiny_encoder
from impasto.models.unet import unet
from impasto.models.upscaler import upscaler, upscaler_input, upscaler_output
from impasto.models.vae import vae_decoder, vae_encoder
from support.roles import encoders_of
from support.running import relative_error, run_graph

BOS, EOS = 49406, 49407


@dataclass
class Comparison:
    graph: Graph
    tensors: dict
    inputs: dict
    oracle: Callable  # () -> torch tensors by output name
    select: Callable = lambda outputs: outputs

    @cached_property
    def expected(self):
        return self.ask_oracle()

    def ask_oracle(self):
        with torch.no_grad(), _without_tf32():
            return {name: tensor.float().cpu().numpy() for name, tensor in self.oracle().items()}

    def run(self, backend, precision="f32"):
        return self.select(run_graph(backend, self.graph, self.tensors, self.inputs, precision))

    def error(self, backend, precision="f32"):
        return worst_error(self.run(backend, precision), self.expected)


def worst_error(got, want):
    assert got.keys() == want.keys()
    return max(relative_error(got[name], want[name]) for name in want)


def compare_unet(module, checkpoint, height, width, *, images=1, tokens=77, paired=False, gains=()):
    """With `gains`, the UNet gets a set of random residuals for each."""
    config = checkpoint.architecture.unet
    graph = unet(
        config, images, height, width, tokens, paired=paired, rewrites=[adding_residuals(n) for n in range(len(gains))]
    )
    inputs, call = _unet_call(module, checkpoint.architecture, config, images, height, width, tokens, paired)
    shapes, normal, sums = {value.name: value.shape for value in graph.inputs}, _normal(4), {}
    for control, gain in enumerate(gains):
        inputs[gain_name(control)] = np.full((1, 1), gain, np.float32)
        for index in range(sum(name.startswith("residual") for name in shapes) // len(gains)):
            name = residual_name(control, index)
            inputs[name] = normal(*shapes[name])
            sums[index] = sums.get(index, 0) + gain * inputs[name]

    def oracle():
        extra = {}
        if gains:
            *down, middle = (_channels_first(module, residual) for residual in sums.values())
            extra = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return {"prediction": call(**extra).sample.permute(0, 2, 3, 1)}

    return Comparison(graph, checkpoint.tensors["unet"], inputs, oracle)


def compare_controlnet(module, addon, architecture, height, width, *, images=1, tokens=77, paired=False):
    """The hint's encoder and the ControlNet, joined into one graph."""
    config = addon.config
    inputs, call = _unet_call(module, architecture, config.encoder, images, height, width, tokens, paired)
    pixels = np.random.default_rng(5).random((images, 8 * height, 8 * width, 3), np.float32)
    inputs["pixels"] = pixels[..., ::-1] if config.bgr else pixels
    hint = hint_encoder(config, images, height, width)
    rest = controlnet(config, images, height, width, tokens, paired=paired, control=1)
    rest = rest.mapped(lambda value: hint.outputs.get(value.name, value))

    def oracle():
        picture = _channels_first(module, pixels.repeat(1 + paired, 0))
        down, middle = call(controlnet_cond=picture, return_dict=False)
        return {residual_name(1, index): x.permute(0, 2, 3, 1) for index, x in enumerate([*down, middle])}

    return Comparison(Graph(hint.ops + rest.ops, rest.outputs), addon.tensors, inputs, oracle)


def _unet_call(module, architecture, config, images, height, width, tokens, paired):
    """Our inputs, and a function that calls the module on the same."""
    rows, normal = 2 * images if paired else images, _normal(0)
    latent, context = normal(images, height, width, config.in_channels), normal(rows, tokens, config.context_width)
    times = [801.25, 3.0, 999.0][:images]
    inputs = {"latent": latent, "context": context, "time": timestep_embedding(times, config.levels[0].channels)}
    extra = {}
    if config.added_width:
        pooled = normal(rows, architecture.text_encoders[-1].projection_width)
        last = [6.0] if architecture.is_refiner else [1024, 768]
        sizes = np.array([[8 * height, 8 * width, 16 * row, 24, *last] for row in range(rows)], np.float32)
        sinusoids = timestep_embedding(sizes.ravel(), config.size_width).reshape(rows, -1)
        inputs["added"] = np.concatenate([pooled, sinusoids], axis=1)
        extra["added_cond_kwargs"] = {"text_embeds": _to(module, pooled), "time_ids": _to(module, sizes)}
    if config.guidance_width:
        # A small scale: diffusers takes the sine of 1000 (scale - 1) in float32, which at 8 is already off by 4e-4.
        inputs["guidance"] = np.tile(guidance_embedding(1.125, config.guidance_width), (images, 1))
        embed = LatentConsistencyModelPipeline.get_guidance_scale_embedding
        extra["timestep_cond"] = _to(module, embed(None, torch.full((rows,), 0.125), config.guidance_width))

    def call(**more):
        x = _channels_first(module, latent.repeat(rows // images, 0))
        t = torch.tensor(times, device=module.device).repeat_interleave(rows // images)
        return module(x, t, _to(module, context), **extra, **more)

    return inputs, call


def compare_decoder(module, checkpoint, height, width, *, images=1):
    latent = _normal(1)(images, height, width, 4)

    def oracle():
        x = _channels_first(module, latent)
        return {"pixels": module.decode(x).sample.permute(0, 2, 3, 1)}

    graph = vae_decoder(checkpoint.architecture.vae, images, height, width)
    return Comparison(graph, checkpoint.tensors["vae"], {"latent": latent}, oracle)


def compare_encoder(module, checkpoint, height, width, *, images=1):
    pixels = np.tanh(_normal(2)(images, height, width, 3))

    def oracle():
        x = _channels_first(module, pixels)
        return {"moments": module.encode(x).latent_dist.parameters.permute(0, 2, 3, 1)}

    graph = vae_encoder(checkpoint.architecture.vae, images, height, width)
    return Comparison(graph, checkpoint.tensors["vae"], {"pixels": pixels}, oracle)


def compare_tiny_decoder(module, addon, height, width, *, images=1):
    latent = 2 * _normal(6)(images, height, width, 4)

    def oracle():
        return {"pixels": (module.decode(_channels_first(module, latent)).sample.permute(0, 2, 3, 1) + 1) / 2}

    graph = tiny_decoder(addon.config, images, height, width)
    return Comparison(graph, addon.tensors, {"latent": soft_clamp(latent)}, oracle)


def compare_tiny_encoder(module, addon, height, width, *, images=1):
    pixels = np.random.default_rng(7).random((images, height, width, 3), np.float32)

    def oracle():
        return {"latent": module.encode(_channels_first(module, 2 * pixels - 1)).latents.permute(0, 2, 3, 1)}

    return Comparison(tiny_encoder(addon.config, images, height, width), addon.tensors, {"pixels": pixels}, oracle)


def compare_upscaler(module, addon, height, width, *, images=1):
    config, pixels = addon.config, np.random.default_rng(8).random((images, height, width, 3), np.float32)

    def oracle():
        return {"pixels": module(torch.from_numpy(pixels).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)}

    def select(outputs):
        return {"pixels": upscaler_output(config, pixels, outputs["enlarged"])}

    graph = upscaler(config, images, height, width)
    return Comparison(graph, addon.tensors, {"pixels": upscaler_input(config, pixels)}, oracle, select)


def miswired_error(comparison, module):
    """How far the oracle moves when its first layer's output channels are reversed."""
    weight, expected = next(module.parameters()), comparison.expected
    weight.copy_(weight.flip(0))
    error = worst_error(comparison.ask_oracle(), expected)
    weight.copy_(weight.flip(0))
    return error


def compare_clip(module, checkpoint, index, *, skip=1, normed=True):
    """`skip` counts layers from the end, as A1111's clip skip does."""
    config, tensors = checkpoint.architecture.text_encoders[index], encoders_of(checkpoint)[index]
    ends = [9, 76]
    ids = np.random.default_rng(3).integers(0, BOS, (2, 77))
    for row, end in zip(ids, ends, strict=True):
        row[0], row[end], row[end + 1 :] = BOS, EOS, config.pad_token
    words = tensors[TOKEN_TABLE].read_rows(ids.ravel()).astype(np.float32).reshape(2, 77, -1)
    inputs = {"embeddings": words + tensors[POSITION_TABLE].read().astype(np.float32)}

    def oracle():
        result = module(torch.from_numpy(ids).to(module.device), output_hidden_states=True)
        hidden = result.hidden_states[-skip]
        outputs = {"hidden": getattr(module, "text_model", module).final_layer_norm(hidden) if normed else hidden}
        return outputs | ({"projected": result.text_embeds} if config.projection_width else {})

    def select(outputs):
        return {name: value[[0, 1], ends] if name == "projected" else value for name, value in outputs.items()}

    return Comparison(clip(config, 2, config.layers + 1 - skip, normed=normed), tensors, inputs, oracle, select)


def _normal(seed):
    random = np.random.default_rng(seed)
    return lambda *shape: random.standard_normal(shape, np.float32)


def _to(module, array):
    return torch.as_tensor(array).to(module.device, module.dtype)


def _channels_first(module, array):
    return _to(module, array).permute(0, 3, 1, 2).contiguous()


@contextmanager
def _without_tf32():
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before


def miswiring_errors(comparison, ours, module, prefixes):
    """By layer: how far `ours` is from the oracle once that layer's output channels are reversed in it."""
    errors = {}
    for name, weight in module.named_parameters():
        if name.startswith(prefixes) and name.endswith("weight"):
            weight.copy_(weight.flip(0))
            errors[name] = worst_error(ours, comparison.ask_oracle())
            weight.copy_(weight.flip(0))
    return errors
