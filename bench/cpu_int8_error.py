"""The error of --precision int8 on trained weights, beside plain torch's. docs/performance-cpu.md gives the results.

Each network runs in torch, in float32, but for the linear layers that Impasto would run in int8. Those run either on
Impasto's kernel, or rounded in torch with a scale for each token and output channel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from cpu_memory import DEMO_PROMPTS
from huggingface_hub import snapshot_download
from support import trained
from support.downloads import downloaded
from support.eight_bits import torch_rounded
from support.oracles import clip_tokenizer
from support.running import relative_error, run_graph

import impasto
from impasto.backends.cpu.backend import CpuBackend
from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.tensors.stored import ArrayTensor

TEXT = (
    "A lighthouse stands on a rocky coast at dusk. Its lamp has just been lit, and the beam sweeps over a grey sea on "
    "which two fishing boats are heading home. Gulls circle above the keeper's cottage, where smoke rises."
)
BACKEND = CpuBackend()

Case = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def smollm2() -> Case:
    folder = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    given = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    return model, lambda: model(**given).last_hidden_state


def vit() -> Case:
    folder = snapshot_download("google/vit-base-patch16-224", allow_patterns=["config.json", "model.safetensors"])
    model = transformers.ViTModel.from_pretrained(folder, add_pooling_layer=False)
    pixels = torch.from_numpy(np.asarray(trained.photograph(224), np.float32) / 127.5 - 1).permute(2, 0, 1)[None]
    return model, lambda: model(pixels).last_hidden_state


def demo() -> Case:
    unet = diffusers.UNet2DConditionModel.from_pretrained(DEMO_FOLDER / "unet").float()
    encoder = transformers.CLIPTextModel.from_pretrained(DEMO_FOLDER / "text_encoder", dtype=torch.float32)
    ids = clip_tokenizer()(list(DEMO_PROMPTS), padding="max_length", return_tensors="pt").input_ids
    context, side = encoder(ids).last_hidden_state, unet.config.sample_size
    latents = torch.randn(len(ids), unet.config.in_channels, side, side, generator=torch.Generator().manual_seed(0))
    return unet, lambda: unet(latents, 900, context).sample


def product(x: torch.Tensor, layer: torch.nn.Linear) -> Graph:
    g = Builder()
    return g.graph(out=g.linear("layer", g.input("x", *x.shape), layer.out_features, bias=False))


def in_impasto(x: torch.Tensor, layer: torch.nn.Linear) -> torch.Tensor:
    tensors = {"layer.weight": ArrayTensor(layer.weight.numpy())}
    out = torch.from_numpy(run_graph(BACKEND, product(x, layer), tensors, {"x": x.numpy()}, "int8")["out"])
    return out if layer.bias is None else out + layer.bias


def in_torch(x: torch.Tensor, layer: torch.nn.Linear) -> Any:
    return torch_rounded(x, layer.weight, layer.bias)


def forward(layer: torch.nn.Linear, rounding: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    is_rounded = BACKEND.kernels(product(x, layer).ops[0], "int8")[0] == "int8"
    return rounding(x, layer) if is_rounded else torch.nn.Linear.forward(layer, x)


def demo_psnr() -> list[float]:
    """Of whole jobs in Impasto, against float32's pictures."""
    pictures = []
    for precision in ("f32", "int8"):
        with impasto.Pipeline.load(device="cpu", precision=precision) as pipe:
            pictures.append(np.array([pipe.generate(prompt, seed=0).images[0] for prompt in DEMO_PROMPTS], float))
    return sorted(10 * np.log10(255**2 / np.square(pictures[0] - pictures[1]).mean((1, 2, 3))))


@torch.no_grad()
def main() -> None:
    print(BACKEND.description, "\n\n| Network | Impasto | Plain torch |\n|---|---|---|")
    for name, load in {"SmolLM2 135M": smollm2, "ViT-B/16": vit, "The demo's UNet": demo}.items():
        model, call = load()
        want, errors = call(), []
        for rounding in (in_impasto, in_torch):
            for layer in model.requires_grad_(False).modules():
                if isinstance(layer, torch.nn.Linear):
                    layer.forward = partial(forward, layer, rounding)
            errors.append(relative_error(call(), want))
        print(f"| {name} | {errors[0]:.1e} | {errors[1]:.1e} |", flush=True)
    print("\nPSNR of the demo's pictures, dB:", ", ".join(f"{each:.1f}" for each in demo_psnr()))


if __name__ == "__main__":
    main()
