"""From the parameters in a PNG back to the settings that made it."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

from impasto.errors import RequestError
from impasto.families.training import Prediction
from impasto.graph.weight import BlockType
from impasto.pipeline.images.read import read_picture
from impasto.pipeline.png_text.syntax import parse_fields, parse_hashes, parse_parameters, parse_title, plain, title
from impasto.pipeline.request import UPSCALERS
from impasto.sampling.samplers import find_sampler
from impasto.sampling.schedules import find_schedule

_MOST_LISTED = 20


def _sampler(name: str) -> str:
    find_sampler(name)
    return name  # as it is, since it may imply a schedule


# Each setting's field, and how it is read. A value that Impasto has no equal of raises.
_Readers = dict[str, tuple[str, Callable[[str], object]]]
_ALWAYS: _Readers = {
    "steps": ("Steps", int),
    "sampler": ("Sampler", _sampler),
    "scheduler": ("Schedule type", lambda name: None if name == "Automatic" else find_schedule(name)),
    "shift": ("Shift", float),
    "cfg_scale": ("CFG scale", float),
    "seed": ("Seed", int),
    "width": ("Size", lambda size: int(size.partition("x")[0])),
    "height": ("Size", lambda size: int(size.partition("x")[2])),
    "clip_skip": ("Clip skip", int),
    "rng": ("RNG", {"NV": "philox", "GPU": "philox", "CPU": "cpu"}.__getitem__),
}
_HIRES: _Readers = {
    "hires_scale": ("Hires upscale", float),
    "hires_steps": ("Hires steps", int),
    "hires_strength": ("Denoising strength", float),
    "hires_upscaler": ("Hires upscaler", lambda name: UPSCALERS[UPSCALERS.index(name.lower())]),
}
_FROM_IMAGE: _Readers = {"strength": ("Denoising strength", float)}
_REFINED: _Readers = {"refiner_switch": ("Refiner switch at", float)}
# The fields that name a file, which the PNG does not hold: the setting and the flag that bring it back.
_FILES = {"Refiner": ("refiner", "--refiner"), "VAE Decoder": ("taesd", "--taesd")}
_DESCRIPTIVE = {"Model", "Model hash", "Version", "Lora hashes", "TI hashes"}
_CONTROL = re.compile(r"ControlNet (\d)")
_CONTROL_NUMBERS = {"weight": "Weight", "start": "Guidance Start", "end": "Guidance End"}
_CONTROL_WAYS = {"Module": ("none", "canny"), "Resize Mode": ("crop and resize",), "Control Mode": ("balanced",)}


@dataclass(frozen=True)
class Recipe:
    prompt: str
    negative_prompt: str
    fields: dict[str, str]

    @staticmethod
    def read(path: str) -> "Recipe":
        text = read_picture(path, "picture").info.get("parameters")
        recipe = Recipe(*parse_parameters(text if isinstance(text, str) else ""))
        if not recipe.fields.keys() & {field for field, _ in _ALWAYS.values()}:
            raise RequestError(
                f"{path[:300]} holds no parameters in A1111's form. Editors and websites often remove them, so look "
                "for the original PNG. To start from its pixels, use -i."
            )
        return recipe

    @property
    def block_type(self) -> str | None:
        return self.fields["Weight type"] if self.fields.get("Weight type") in get_args(BlockType) else None

    @property
    def prediction(self) -> str | None:
        return self.fields["Prediction"] if self.fields.get("Prediction") in get_args(Prediction) else None

    @property
    def controls(self) -> dict[int, dict[str, Any]]:
        """Each ControlNet's settings, by its place among them."""
        return dict(enumerate(map(_control, self._units.values())))

    @property
    def _units(self) -> dict[str, dict[str, str]]:
        return {key: parse_fields(self.fields[key]) for key in sorted(self.fields) if _CONTROL.fullmatch(key)}

    def settings(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The recorded settings under those `given`, and notes on all that is not repeated."""
        fields, notes = self.fields, []
        hires = any(key.startswith(("Hires ", "First pass size")) for key in fields)
        if "image" in given:
            readers = _ALWAYS | ({} if hires else _FROM_IMAGE)
        else:
            readers = _ALWAYS | (_HIRES if hires and ("Hires upscale" in fields or "hires_scale" in given) else {})
            if "Denoising strength" in fields and not hires:
                notes.append("The picture was made from another, which it does not hold. Pass that one with -i.")
        if "Mask blur" in fields and "mask" not in given:
            notes.append("The picture was made with a mask, which it does not hold. Pass that with --mask.")
        readers |= _REFINED if "refiner" in given else {}
        for field, (name, flag) in _FILES.items():
            if field in fields and name not in given:
                notes.append(f"The picture was made with the {field} {fields[field][:100]}. Pass its file with {flag}.")
        for number, unit in enumerate(self._units.values()):
            model = unit.get("Model", "")[:100]
            if number >= len(given.get("control") or ()):
                notes.append(
                    f"The picture was made with the ControlNet {model}. Pass it and its picture with --control."
                )
            elif odd := [key for key, known in _CONTROL_WAYS.items() if unit.get(key, known[0]).lower() not in known]:
                notes.append(f"Not repeated for {model}: {'; '.join(f'{key}: {unit[key][:60]}' for key in odd)}.")

        settings: dict[str, Any] = {"negative_prompt": self.negative_prompt}
        missed = fields.keys() - {field for field, _ in readers.values()} - {*_DESCRIPTIVE, *_FILES, *self._units}
        if self.block_type:
            missed.remove("Weight type")
        if self.prediction:
            missed.remove("Prediction")
        if fields.get("Mask blur") == "0":
            missed.remove("Mask blur")
        for name, (field, read) in readers.items():
            if field in fields and name not in given:
                try:
                    settings[name] = read(fields[field])
                except (ValueError, KeyError):
                    missed.add(field)
        if "sampler" in given and find_sampler(given["sampler"]).scheduler:
            settings.pop("scheduler", None)

        if listed := [f"{key}: {value[:60]}" for key, value in fields.items() if key in missed]:
            more = f"; and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
            notes.append(f"Not repeated: {'; '.join(listed[:_MOST_LISTED])}{more}.")
        if not fields.get("Version", "").startswith("Impasto"):
            notes.append("Another program made the picture, so the result may differ from it.")
        return {**settings, **given}, notes

    def file_notes(self, parameters: str) -> list[str]:
        """On each file that is not the one that made the picture, given the parameters of the repeat."""
        new = Recipe(*parse_parameters(parameters))
        notes = [*self._model_notes(new), *self._prompt_notes(new)]
        networks = [("refiner", self.fields.get("Refiner"), new.fields.get("Refiner"))]
        units = zip(self._units.values(), new._units.values(), strict=False)
        networks += [("ControlNet", then.get("Model"), now.get("Model")) for then, now in units]
        for kind, then, now in networks:
            if then and now and _differ(parse_title(then), parse_title(now)):
                notes.append(f"The picture was made with the {kind} {then[:100]}, not {now}.")
        return notes

    def _model_notes(self, new: "Recipe") -> Iterator[str]:
        then, now = ((each.fields.get("Model", "")[:100], each.fields.get("Model hash")) for each in (self, new))
        if any(then) and _differ(then, now):
            recorded = title(*then).strip()[:170]
            yield f"The picture was made with the model {recorded}, not {title(*now)}. Name it with -m."

    def _prompt_notes(self, new: "Recipe") -> Iterator[str]:
        """A LoRA that is missing has its note already, but a missing embedding passes for words."""
        words = plain(f"{new.prompt}\n{new.negative_prompt}").replace("\\", "").casefold()
        for kind, field in (("LoRA", "Lora hashes"), ("embedding", "TI hashes")):
            used = parse_hashes(new.fields.get(field, ""))
            for name, digest in parse_hashes(self.fields.get(field, ""))[:_MOST_LISTED]:
                own = [other for called, other in used if called.casefold() == name.casefold()]
                made = f"The picture was made with the {kind} {title(name[:100], digest[:64])}"
                if own and digest not in own:
                    yield f"{made}, and the file of that name is another: [{own[0]}]."
                elif not own and kind == "embedding" and name.casefold() in words:
                    yield f"{made}. Pass its folder with --embedding-dir."


def _control(unit: Mapping[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, field in _CONTROL_NUMBERS.items():
        with suppress(KeyError, ValueError):
            settings[name] = float(unit[field])
    if unit.get("Module", "").lower() == "canny":
        settings["preprocessor"] = "canny"
        with suppress(KeyError, ValueError, OverflowError):
            settings["preprocessor"] = "canny:{}:{}".format(*(int(float(unit[f"Threshold {end}"])) for end in "AB"))
    return settings


def _differ(then: tuple[str, str | None], now: tuple[str, str | None]) -> bool:
    """Two files' names and hashes. The hashes decide, where both have one."""
    return then[1] != now[1] if then[1] and now[1] else then[0] != now[0]
