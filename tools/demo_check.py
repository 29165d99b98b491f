"""Sample a trained demo model with diffusers alone, and judge its pictures from their pixels."""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from demo_shapes import random_scene
from diffusers import AutoencoderKL, EulerDiscreteScheduler, UNet2DConditionModel
from PIL import Image, ImageDraw
from transformers import CLIPTextModel

from impasto.text.tokenizer import encode

BEGIN, END, POSITIONS = 49406, 49407, 77
STEPS = 20
# Width, height and guidance. The oblong sizes are not trained on.
SETTINGS = ((256, 256, 7), (128, 128, 7), (200, 152, 7), (144, 232, 7), (256, 256, 2))
LOOSE_PROMPTS = (
    "a red circle and a blue square on a white background",
    "yellow star",
    "a photo of a big green triangle, masterpiece",
    "white circle, orange star",
    "a square",
    "a purple car on black",
    "an astronaut riding a horse",
    "",
)
_COLUMNS, _CELL, _CAPTION = 8, 260, 28


def padded(tokens: list[int]) -> list[int]:
    return [BEGIN, *tokens[: POSITIONS - 2], *[END] * POSITIONS][:POSITIONS]


def load(folder: Path, device: torch.device) -> tuple[CLIPTextModel, AutoencoderKL, UNet2DConditionModel]:
    parts = {"text_encoder": CLIPTextModel, "vae": AutoencoderKL, "unet": UNet2DConditionModel}
    return tuple(kind.from_pretrained(folder / name).to(device).float() for name, kind in parts.items())


@torch.no_grad()
def check(folder: Path, sheet_path: Path, device: torch.device, count: int) -> None:
    """Write a contact sheet, and print how many of `count` pictures at each setting show just what was asked."""
    text, vae, unet = load(folder, device)
    scheduler = EulerDiscreteScheduler.from_pretrained(folder / "scheduler")
    generator, rng = torch.Generator().manual_seed(1), random.Random(1)

    def sample(prompts: list[str], width: int, height: int, guidance: float) -> np.ndarray:
        tokens = [padded(encode(prompt)) for prompt in [*prompts, *[""] * len(prompts)]]
        context = text(torch.tensor(tokens, device=device)).last_hidden_state
        scheduler.set_timesteps(STEPS, device=device)
        x = torch.randn(len(prompts), 4, height // 8, width // 8, generator=generator).to(device)
        x = x * scheduler.init_noise_sigma
        for t in scheduler.timesteps:
            asked, plain = unet(scheduler.scale_model_input(x, t).repeat(2, 1, 1, 1), t, context).sample.chunk(2)
            x = scheduler.step(plain + guidance * (asked - plain), t, x).prev_sample
        pixels = vae.decode(x / vae.config.scaling_factor).sample
        return (127.5 * (pixels + 1)).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()

    rows, trials = [], []
    for setting in SETTINGS:
        scenes = [random_scene(rng) for _ in range(count)]
        loose = LOOSE_PROMPTS[:count] if setting == SETTINGS[0] else ()
        prompts = [*(scene.prompt() for scene in scenes), *loose]
        pictures = sample(prompts, *setting)
        trials.append((setting, scenes, pictures[:count]))
        captioned = list(zip(prompts, pictures, strict=True))
        rows += filter(None, (captioned[count:], captioned[:count][:_COLUMNS]))
    _contact_sheet(rows).save(sheet_path)

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.pictures import describe

    for (width, height, guidance), scenes, pictures in trials:
        seen = [describe(picture) for picture in pictures]
        wrong = [(s, d) for s, d in zip(scenes, seen, strict=True) if d != (s.background, list(s.shapes))]
        print(f"{width}x{height}, guidance {guidance}: {count - len(wrong)} of {count} right", flush=True)
        for scene, description in wrong[:3]:
            print(f"  {scene.prompt()} -> {description.shapes[:4]} on {description.background}")


def _contact_sheet(rows: list[list[tuple[str, np.ndarray]]]) -> Image.Image:
    sheet = Image.new("RGB", (_COLUMNS * _CELL, len(rows) * (_CELL + _CAPTION)), "silver")
    for row, cells in enumerate(rows):
        for column, (prompt, picture) in enumerate(cells):
            left, top = column * _CELL, row * (_CELL + _CAPTION)
            ImageDraw.Draw(sheet).text((left + 2, top), prompt.replace(" on ", "\non "), "black")
            sheet.paste(Image.fromarray(picture), (left + 2, top + _CAPTION))
    return sheet
