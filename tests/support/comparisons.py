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
from impasto.models.embeddings import guidance_embedding, timestep_embedding
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder, vae_encoder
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


def compare_unet(module, checkpoint, height, width, *, images=1, tokens=77, paired=False):
    config, rows = checkpoint.architecture.unet, 2 * images if paired else images
    normal = _normal(0)
    latent, context = normal(images, height, width, 4), normal(rows, tokens, config.context_width)
    times = [801.25, 3.0, 999.0][:images]
    inputs = {"latent": latent, "context": context, "time": timestep_embedding(times, config.levels[0].channels)}
    extra = {}
    if config.added_width:
        pooled = normal(rows, config.added_width - 6 * config.size_width)
        sizes = np.array([[8 * height, 8 * width, 16 * row, 24, 1024, 768] for row in range(rows)], np.float32)
        sinusoids = timestep_embedding(sizes.ravel(), config.size_width).reshape(rows, -1)
        inputs["added"] = np.concatenate([pooled, sinusoids], axis=1)
        extra["added_cond_kwargs"] = {"text_embeds": _to(module, pooled), "time_ids": _to(module, sizes)}
    if config.guidance_width:
        # A small scale: diffusers takes the sine of 1000 (scale - 1) in float32, which at 8 is already off by 4e-4.
        inputs["guidance"] = np.tile(guidance_embedding(1.125, config.guidance_width), (images, 1))
        embed = LatentConsistencyModelPipeline.get_guidance_scale_embedding
        extra["timestep_cond"] = _to(module, embed(None, torch.full((rows,), 0.125), config.guidance_width))

    def oracle():
        x = _to(module, latent.repeat(rows // images, 0)).permute(0, 3, 1, 2).contiguous()
        t = torch.tensor(times, device=module.device).repeat_interleave(rows // images)
        return {"prediction": module(x, t, _to(module, context), **extra).sample.permute(0, 2, 3, 1)}

    return Comparison(unet(config, images, height, width, tokens, paired=paired), checkpoint.unet, inputs, oracle)


def compare_decoder(module, checkpoint, height, width, *, images=1):
    latent = _normal(1)(images, height, width, 4)

    def oracle():
        x = _to(module, latent).permute(0, 3, 1, 2).contiguous()
        return {"pixels": module.decode(x).sample.permute(0, 2, 3, 1)}

    graph = vae_decoder(checkpoint.architecture.vae, images, height, width)
    return Comparison(graph, checkpoint.vae, {"latent": latent}, oracle)


def compare_encoder(module, checkpoint, height, width, *, images=1):
    pixels = np.tanh(_normal(2)(images, height, width, 3))

    def oracle():
        x = _to(module, pixels).permute(0, 3, 1, 2).contiguous()
        return {"moments": module.encode(x).latent_dist.parameters.permute(0, 2, 3, 1)}

    graph = vae_encoder(checkpoint.architecture.vae, images, height, width)
    return Comparison(graph, checkpoint.vae, {"pixels": pixels}, oracle)


def compare_clip(module, checkpoint, index, *, skip=1, normed=True):
    """`skip` counts layers from the end, as A1111's clip skip does."""
    config, tensors = checkpoint.architecture.text_encoders[index], checkpoint.text_encoders[index]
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


@contextmanager
def _without_tf32():
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before
