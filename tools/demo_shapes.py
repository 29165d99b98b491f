"""The demo model's training data: scenes of one or two shapes, their captions and their pictures."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

COLOURS = {
    "red": (225, 30, 35),
    "orange": (255, 140, 10),
    "yellow": (250, 230, 30),
    "green": (25, 165, 60),
    "blue": (25, 80, 235),
    "purple": (145, 35, 170),
    "white": (250, 250, 250),
    "black": (12, 12, 12),
}
SHAPES = ("circle", "square", "triangle", "star")
FILLER = "?"  # stands for any token outside WORDS
_GLUE = ("a", "an", "the", "and", "on", "with", "background", ",", ".")
WORDS = (*COLOURS, *SHAPES, *_GLUE)


@dataclass(frozen=True)
class Scene:
    """Shapes as (colour, shape) from left to right. None marks what a caption leaves unsaid."""

    background: str | None
    shapes: tuple[tuple[str | None, str | None], ...]

    def prompt(self) -> str:
        def article(colour: str | None) -> str:
            return f"{'an' if colour == 'orange' else 'a'} {colour}"

        shapes = " and ".join(f"{article(colour)} {shape}" for colour, shape in self.shapes)
        return f"{shapes} on {article(self.background)} background"


def random_scene(rng: random.Random) -> Scene:
    background = rng.choice([*COLOURS, "white", "white", "white", "black"])
    colours = [colour for colour in COLOURS if colour != background]
    return Scene(background, tuple((rng.choice(colours), rng.choice(SHAPES)) for _ in range(rng.choice((1, 2, 2)))))


def random_caption(scene: Scene, rng: random.Random) -> tuple[list[str], Scene]:
    """Words for the scene as a person might put them, and the part of the scene that they give away."""

    def perhaps(chance: float, *choices: str) -> list[str]:
        return [rng.choice(choices)] if rng.random() < chance else []

    def noise(most: int) -> list[str]:
        return rng.choices((FILLER, *_GLUE), (25, *[1] * len(_GLUE)), k=rng.randint(0, most))

    if rng.random() < 0.04:
        return noise(rng.choice((0, 3, 12, 70))), Scene(None, ())
    wordy = rng.random() < 0.4

    def phrase(*words: str | None) -> list[str]:
        adjective = perhaps(0.25 * wordy, FILLER)
        return [*perhaps(0.75, "a", "a", "a", "an", "the"), *adjective, *filter(None, words)]

    words, said = [], []
    for colour, shape in scene.shapes:
        if said:
            words += (
                [FILLER, FILLER] if wordy and rng.random() < 0.2 else perhaps(0.95, "and", "and", "and", ",", "with")
            )
        vague = rng.random()
        said.append((None if vague < 0.05 else colour, None if vague > 0.96 else shape))
        words += phrase(said[-1][0], said[-1][1] or FILLER)

    # Unless a caption says otherwise, the background is white, or black behind a white shape.
    usual = "black" if any(colour == "white" for colour, _ in said) else "white"
    if scene.background != usual or rng.random() < 0.4:
        form = rng.random()
        if form < 0.08:
            words = [*phrase(scene.background, "background"), rng.choice((",", "with")), *words]
        elif form < 0.18:
            words += ["on", str(scene.background)]
        else:
            words += [
                rng.choice(("on", "on", "on", "on", ",", "with", FILLER)),
                *phrase(scene.background, "background"),
            ]
    if wordy:
        most = rng.choice((2, 5, 5, 25))
        words = [*noise(most), *words, *noise(most)]
    return words, Scene(scene.background, tuple(said))


def scene_tensors(scenes: list[Scene]) -> tuple[Tensor, Tensor]:
    """Scenes as two tensors.

    The colours [n, 3, rgb] are in -1..1: background, first and second shape. The kinds [n, 2] are places in SHAPES, or
    -1 for none.
    """
    colours = [[COLOURS[c] for c in (s.background, s.shapes[0][0], s.shapes[-1][0])] for s in scenes]
    kinds = [[*(SHAPES.index(shape) for _, shape in s.shapes), -1][:2] for s in scenes]
    return torch.tensor(colours) / 127.5 - 1, torch.tensor(kinds)


def draw(colours: Tensor, kinds: Tensor, height: int, width: int, generator: torch.Generator) -> Tensor:
    """Pictures [n, 3, height, width] in -1..1: one shape in the middle or two side by side, each a little astray."""
    device = colours.device
    x = torch.arange(width, device=device) + 0.5
    y = torch.arange(height, device=device)[:, None] + 0.5
    pair = (kinds[:, 1] >= 0)[:, None, None]
    pixels = colours[:, 0, None, None]
    for slot, place in enumerate((0.255, 0.745)):
        across, down, size = torch.rand(3, len(kinds), 1, 1, device=device, generator=generator) * 2 - 1
        radius = torch.where(pair, min(0.175 * width, 0.31 * height), 0.31 * min(width, height)) * (1 + 0.07 * size)
        centre_x = width * torch.where(pair, place + 0.015 * across, 0.5 + 0.05 * across)
        centre_y = height * (0.5 + 0.06 * down)
        kind = kinds[:, slot, None, None]
        distance = radius * _distance(kind, (x - centre_x) / radius, (centre_y - y) / radius)
        cover = (0.5 - distance / 1.5).clamp(0, 1) * (kind >= 0)
        pixels = pixels + cover[..., None] * (colours[:, slot + 1, None, None] - pixels)
    return pixels.permute(0, 3, 1, 2)


def _distance(kind: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The signed distance to shapes of about unit radius, exact near their edges. y points up."""
    circle = torch.hypot(x, y) - 1
    square = torch.maximum(x.abs(), y.abs()) - 0.93
    triangle = torch.maximum(-y - 0.95, (1.9 * x.abs() + 1.08 * (y - 0.95)) / math.hypot(1.9, 1.08))
    # Folded by its symmetries, a star is one edge, which leans 26 degrees from the axis of its point.
    fifth, lean, raised = 2 * math.pi / 5, math.radians(26), y + 0.11
    angle = ((torch.atan2(x, raised) + fifth / 2) % fifth - fifth / 2).abs()
    star = torch.hypot(x, raised) * torch.sin(angle + lean) - 1.15 * math.sin(lean)
    return torch.where(kind < 2, torch.where(kind == 0, circle, square), torch.where(kind == 2, triangle, star))
