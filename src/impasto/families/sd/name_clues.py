"""What a model's name says of its training. For most few-step, x0 and flow models that is the only sign."""

import re
from dataclasses import replace
from pathlib import Path

from impasto.families.training import Distillation, Prediction, Training

_NOT = r"(?<!\bno )(?<!\bnon )(?<!\bnot )"
_TECHNICAL = r"\d|(sd|sdxl|xl|v|fp|vae|baked|bakedvae|inpaint\w*|pruned|cfg|dpm\w*|final)\b"
# Each pattern is searched for in a name's words, and the first that is found wins.
_DISTILLATIONS: dict[Distillation, str] = {
    "lcm": r"\blcm\b",
    "dmd2": r"\bdmd\b",
    "lightning": r"\b\w*lightning\b",
    "hyper": rf"\b(sd|xl|sdxl)?hyper(sd|sdxl|xl|vae)\b|\bhyper(?=$| ({_TECHNICAL}))",  # not "hyper realism"
    "turbo": r"\b\w*turbo\b",
    "tcd": r"\btcd\b",
    "pcm": r"\bpcm\b",
    "flash": r"\b(sd ?)?xl flash\b",
}
_ONLY_AFTER_SD1 = ("lightning", "turbo", "flash")  # in an SD 1 model's name these are just words
_STEPS = re.compile(r"(?<![0-9.v])([1-9]|1[0-6])[-_ ]?steps?(?![-_ =]?[0-9]{2}|[a-z])", re.IGNORECASE)


def published_name(folder: Path) -> str:
    """A folder's name or, for a snapshot in the hub's cache, its repository's."""
    return folder.parent.parent.name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name


def name_words(name: str) -> str:
    """The name's words and numbers in lower case, with a space between them. Download sites write camelCase."""
    name = re.sub("(LCM|DMD)", r" \1 ", name)
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name)).lower()


def named_prediction(name: str) -> Prediction | None:
    words = name_words(name)
    if re.search(r"rectified ?flow|flow ?match|nyaflow|(noob|chenkin|illustrious).*(\b|xl)rf\b", words):
        return "flow"
    if re.search(r"(?<![a-z0-9])x0(?![._,]?[0-9]|[a-z])", name.lower()):  # "x0.5" is a merge's weight
        return "x0"
    is_v = re.search(rf"{_NOT}\b\w*v ?pred(iction)?\b", words)
    is_eps = re.search(r"\beps(ilon)?\b", words)
    return None if bool(is_v) == bool(is_eps) else "v" if is_v else "eps"


def with_named_distillation(training: Training, name: str, *, sd1: bool) -> tuple[Training, list[str]]:
    """The training with what the name adds about a few-step model, and a note if the name is the only sign."""
    words, counted = name_words(name), _STEPS.search(name)
    kinds = (kind for kind in _DISTILLATIONS if counted or not (sd1 and kind in _ONLY_AFTER_SD1))
    found = (kind for kind in kinds if re.search(f"{_NOT}({_DISTILLATIONS[kind]})", words))
    named: Distillation | None = next(found, "few-step" if counted else None)
    if named is None:
        return training, []
    steps = training.distilled_steps or (int(counted[1]) if counted else None)
    note = (
        f"Guessed from the file name that this is a few-step model ({named}). "
        "If it is not, set the steps, guidance and sampler yourself, or rename the file."
    )
    notes = [] if training.distillation else [note]
    return replace(training, distillation=training.distillation or named, distilled_steps=steps), notes
