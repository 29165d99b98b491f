"""Train the demo model, SD 1 in miniature, on drawn shapes: python tools/train_demo.py OUT --seconds 190

Writes OUT/demo (a diffusers folder), OUT/demo.tar and OUT/demo.png. The default time suits an H100.
"""

import time

STARTED = time.monotonic()  # the imports below are slow enough to count against --seconds

# ruff: noqa: E402
import argparse
import copy
import json
import random
import tarfile
from functools import partial
from pathlib import Path

import diffusers
import torch
from demo_check import BEGIN, END, POSITIONS, check, load, padded
from demo_fitting import Batch, fit
from demo_shapes import COLOURS, FILLER, SHAPES, WORDS, Scene, draw, random_caption, random_scene, scene_tensors
from diffusers import AutoencoderKL, EulerDiscreteScheduler, UNet2DConditionModel
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModel

from impasto.text.tokenizer import encode

TEXT_WIDTH = 32
MEANING_WIDTH = 28  # the other four numbers are slack for the final layer norm
# SD's last timestep leaves enough signal to give away a flat picture's colours, and sampling starts without it.
# Faint latents close that gap, so the UNet learns to take colours from the prompt.
LATENT_RMS = 0.5
VAE_SIZES = ((128, 128), (96, 176), (256, 256))  # height and width in pixels
LATENT_SIZES = (
    (32, 32),
    (16, 16),
    (24, 24),
    (17, 31),
    (31, 16),
    (21, 26),
    (27, 21),
    (29, 30),
    (28, 18),
    (23, 17),
    (32, 23),
)
SCHEDULE = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "prediction_type": "v_prediction",  # at high noise, a small error in predicted noise is a large one in colour
}


def new_networks() -> tuple[CLIPTextModel, AutoencoderKL, UNet2DConditionModel]:
    text = CLIPTextConfig(
        vocab_size=END + 1,
        hidden_size=TEXT_WIDTH,
        intermediate_size=4 * TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        num_hidden_layers=4,
        num_attention_heads=2,
        max_position_embeddings=POSITIONS,
        hidden_act="quick_gelu",
        bos_token_id=BEGIN,
        eos_token_id=END,
        pad_token_id=END,
        architectures=["CLIPTextModel"],
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 48, 64),
        layers_per_block=1,
        norm_num_groups=4,
        sample_size=256,
        force_upcast=False,
    )
    unet = UNet2DConditionModel(
        sample_size=32,
        down_block_types=("CrossAttnDownBlock2D",) * 3,
        up_block_types=("CrossAttnUpBlock2D",) * 3,
        block_out_channels=(64, 96, 96),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,  # diffusers' name for the number of heads
    )
    return CLIPTextModel(text), vae, unet


def meaning(scene: Scene) -> list[float]:
    """What the text encoder learns to say about a caption. Whatever the caption leaves open is zero."""

    def colour_code(colour: str | None) -> list[float]:
        if colour is None:
            return [0.0] * 6
        number = list(COLOURS).index(colour)
        return [*(value / 127.5 - 1 for value in COLOURS[colour]), *((number >> bit & 1) - 0.5 for bit in range(3))]

    code = colour_code(scene.background) + [1.5 * (len(scene.shapes) == count) for count in (1, 2)]
    for colour, shape in [*scene.shapes, (None, None), (None, None)][:2]:
        code += colour_code(colour) + [2.0 * (shape == name) for name in SHAPES]
    return code


class Training:
    """Captioned scenes on a device, and the three stages that learn from them. `scale` multiplies every batch."""

    def __init__(self, device: torch.device, scale: float, seed: int) -> None:
        self.device, self.scale = device, scale
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.generator = torch.Generator(device).manual_seed(seed)
        self.uniform = partial(torch.rand, device=device, generator=self.generator)
        self.normal = partial(torch.randn, device=device, generator=self.generator)

        rng = random.Random(seed)
        scenes = [random_scene(rng) for _ in range(self.scaled(40_000))]
        captions = [random_caption(scene, rng) for scene in scenes]
        self.token_of = {word: token for word in (FILLER, *WORDS) for (token,) in [encode(word)]}
        self.tokens = torch.tensor([padded([self.token_of[word] for word in words]) for words, _ in captions]).to(
            device
        )
        self.meanings = torch.tensor([meaning(said) for _, said in captions]).to(device)
        self.colours, self.kinds = (tensor.to(device) for tensor in scene_tensors(scenes))

    def scaled(self, count: float) -> int:
        return max(1, round(count * self.scale))

    def pick(self, count: float, among: Tensor) -> Tensor:
        return torch.randint(len(among), (self.scaled(count),), device=self.device, generator=self.generator)

    def train_text(self, text: CLIPTextModel, deadline: float) -> None:
        """Teach every padding position the caption's meaning, so that even untrained cross-attention finds it."""
        known = torch.tensor([BEGIN, END, *(self.token_of[word] for word in WORDS)], device=self.device)
        # Only known words have a row to train; all others, the filler among them, are zero.
        rows = nn.Parameter(0.3 * self.normal(len(known), TEXT_WIDTH))
        positions = text.embeddings.position_embedding.weight
        waves = torch.arange(POSITIONS)[:, None] * torch.logspace(0.2, -1.7, TEXT_WIDTH // 2)
        positions.data.copy_(0.2 * torch.cat([waves.sin(), waves.cos()], 1))
        trained = nn.ModuleList([nn.ParameterList([rows, positions]), text.encoder, text.final_layer_norm])

        def loss(tokens: Tensor, meanings: Tensor) -> Tensor:
            # CLIPTextModel.forward builds masks and pools, which a CUDA graph may not capture.
            x = (tokens[..., None] == known).float() @ rows + positions
            for layer in text.encoder.layers:
                h, attention = layer.layer_norm1(x), layer.self_attn
                projections = (attention.q_proj, attention.k_proj, attention.v_proj)
                q, k, v = (p(h).unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for p in projections)
                h = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + attention.out_proj(h.transpose(1, 2).flatten(2))
                x = x + layer.mlp(layer.layer_norm2(x))
            errors = (text.final_layer_norm(x)[..., :MEANING_WIDTH] - meanings[:, None]).square().mean(2)
            padding = tokens == END
            return ((errors * padding).sum(1) / padding.sum(1)).mean()

        def batch() -> Batch:
            chosen = self.pick(192, self.tokens)
            return self.tokens[chosen], self.meanings[chosen]

        fit("text", trained, torch.float32, loss, [batch], deadline)
        table = text.embeddings.token_embedding.weight.data
        table.zero_()
        table[known] = rows.data

    def train_vae(self, vae: AutoencoderKL, deadline: float) -> None:
        def loss(pixels: Tensor, noise: Tensor) -> Tensor:
            latent = _latent_mean(vae, pixels.to(self.dtype)).float()
            # Noise teaches the decoder to forgive the UNet.
            error = vae.decoder(vae.post_quant_conv((latent + noise).to(self.dtype))).float() - pixels
            edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
            # In place of a KL term: three channels stay near the cell's colour, and the fourth near zero.
            drift = (latent[:, :3] - functional.avg_pool2d(pixels, 8)).square().mean()
            return error.abs().mean() + 2 * error.square().mean() + edges + drift + 0.01 * latent[:, 3].square().mean()

        def batch(height: int, width: int) -> Batch:
            # Whole scenes, not crops: group norms make every pixel depend on the whole picture's statistics.
            chosen = self.pick(330_000 / (height * width), self.kinds)
            count = len(chosen)
            colours = torch.where(
                self.uniform(count, 3, 1) < 0.2, 2 * self.uniform(count, 3, 3) - 1, self.colours[chosen]
            )
            noise = 0.15 * self.uniform(count, 1, 1, 1) * self.normal(count, 4, height // 8, width // 8)
            return draw(colours, self.kinds[chosen], height, width, self.generator), noise

        fit("vae", vae, self.dtype, loss, [partial(batch, *size) for size in VAE_SIZES], deadline)
        vae.quant_conv.weight.data[4:] = 0
        vae.quant_conv.bias.data[4:] = -12  # the log variance: next to none
        latents = self.latents(vae, self.pick(256, self.kinds), 24, 24)
        vae.register_to_config(scaling_factor=round(LATENT_RMS / latents.square().mean().sqrt().item(), 5))

    @torch.no_grad()
    def latents(self, vae: AutoencoderKL, chosen: Tensor, height: int, width: int) -> Tensor:
        vae = copy.deepcopy(vae).type(self.dtype)
        parts = chosen.split(self.scaled(256))
        pictures = (draw(self.colours[p], self.kinds[p], 8 * height, 8 * width, self.generator) for p in parts)
        return torch.cat([_latent_mean(vae, pixels.to(self.dtype)).float() for pixels in pictures])

    def overshoot(self, clean: Tensor, sigma: Tensor) -> Tensor:
        """What strong guidance might have added to these latents. Having seen such excess, the UNet takes it back.

        Guidance overdoes each part of a picture until it stands a few sigmas clear of the noise.
        """
        count, width = len(clean), clean.shape[3]
        background = clean[:, :, :2].mean((2, 3), keepdim=True).expand_as(clean)
        left = torch.arange(width, device=self.device) < width / 2
        parts = torch.stack([background, (clean - background) * left, (clean - background) * ~left])
        clearance = 7 * self.uniform(3, count, 1, 1, 1) ** 1.5 * (self.uniform(count, 1, 1, 1) < 0.6)
        gains = clearance * sigma / (torch.linalg.vector_norm(parts, dim=(2, 3, 4), keepdim=True) + 1e-3)
        return (gains.clamp(max=5) * parts).sum(0)

    def train_unet(
        self, unet: UNet2DConditionModel, text: CLIPTextModel, vae: AutoencoderKL, deadline: float, pace: float
    ) -> None:
        with torch.no_grad():
            tokens = torch.cat([self.tokens, self.tokens.new_tensor([padded([])])])  # the last is the empty prompt
            contexts = torch.cat([text(part).last_hidden_state.to(self.dtype) for part in tokens.split(4096)])
        kept = EulerDiscreteScheduler(**SCHEDULE).alphas_cumprod.to(self.device)
        sigmas = ((1 - kept) / kept).sqrt()

        def loss(noisy: Tensor, t: Tensor, context: Tensor, v: Tensor, weight: Tensor) -> Tensor:
            return 10 * (weight * (unet(noisy, t, context).sample.float() - v).square()).mean()

        def batch(scenes: Tensor, latents: Tensor) -> Batch:
            chosen = self.pick(min(96, 40_000 / latents[0, 0].numel()), scenes)
            clean, count = latents[chosen], len(chosen)
            context = contexts[torch.where(self.uniform(count) < 0.2, len(contexts) - 1, scenes[chosen])]
            # Layout, colour and shape are all settled at high noise, so it gets more samples and more weight.
            t = (1015 * self.uniform(count, 1, 1, 1) ** 0.75).clamp(max=999)
            sigma = torch.lerp(sigmas[t.floor().long()], sigmas[t.ceil().long()], t.frac())
            overshoot = ((999 - t) / 50).clamp(max=1) * self.overshoot(clean, sigma)
            noise = self.normal(clean.shape) + 0.03 * self.normal(count, 4, 1, 1)
            signal = (1 + sigma**2).rsqrt()
            noisy = signal * (clean + overshoot + sigma * noise)
            v = (signal * noisy - clean) / (signal * sigma)
            return noisy.to(self.dtype), t.flatten(), context, v, (signal * sigma) ** 2 + 0.03

        sources = []
        for size in LATENT_SIZES:
            scenes = self.pick(4096, self.kinds)
            sources.append(partial(batch, scenes, vae.config.scaling_factor * self.latents(vae, scenes, *size)))
        fit("unet", unet, self.dtype, loss, sources, deadline, pace)


def _latent_mean(vae: AutoencoderKL, pixels: Tensor) -> Tensor:
    return vae.quant_conv(vae.encoder(pixels))[:, :4]


def save(folder: Path, text: CLIPTextModel, vae: AutoencoderKL, unet: UNet2DConditionModel) -> None:
    """Write a float16 diffusers folder, and beside it the same as a tar file."""
    index = {"_class_name": "StableDiffusionPipeline", "_diffusers_version": diffusers.__version__}
    index["scheduler"] = ["diffusers", "EulerDiscreteScheduler"]
    EulerDiscreteScheduler(**SCHEDULE).save_config(folder / "scheduler")
    for name, network, library, prefix, file in (
        ("text_encoder", text, "transformers", "text_model.", "model"),
        ("vae", vae, "diffusers", "", "diffusion_pytorch_model"),
        ("unet", unet, "diffusers", "", "diffusion_pytorch_model"),
    ):
        index[name] = [library, type(network).__name__]
        config = json.loads((network.config if network is text else network).to_json_string())
        config.pop("_name_or_path", None)
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        weights = {prefix + key: value.half().cpu().contiguous() for key, value in network.state_dict().items()}
        save_file(weights, folder / name / f"{file}.safetensors", {"format": "pt"})
    (folder / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")
    with tarfile.open(folder.with_suffix(".tar"), "w") as archive:
        archive.add(folder, folder.name)
    print(
        f"saved {folder.with_suffix('.tar').stat().st_size / 1e6:.2f} MB at {time.monotonic() - STARTED:.0f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=190, help="wall time, the last 6%% kept for the check")
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="go on training the UNet of this saved model")
    parser.add_argument("--scale", type=float, default=1.0, help="of batches and data; 0.02 for a trial on a CPU")
    arguments = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_float32_matmul_precision("high")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles a kernel for every shape
    torch.manual_seed(0)
    training = Training(device, arguments.scale, seed=2 if arguments.resume else 0)
    text, vae, unet = load(arguments.resume, device) if arguments.resume else (n.to(device) for n in new_networks())

    def after(share: float) -> float:
        """The moment when this share of the remaining training time will have passed."""
        return share * (STARTED + 0.94 * arguments.seconds) + (1 - share) * time.monotonic()

    print(f"on {device}, set up in {time.monotonic() - STARTED:.0f} s", flush=True)
    if not arguments.resume:
        training.train_text(text, after(0.06))
        training.train_vae(vae, after(0.25))
    training.train_unet(unet, text, vae, after(1), pace=0.5 if arguments.resume else 1.0)
    save(arguments.out / "demo", text, vae, unet)
    check(arguments.out / "demo", arguments.out / "demo.png", device, training.scaled(32))


if __name__ == "__main__":
    main()
