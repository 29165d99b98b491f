"""A picture's parameters, with the older and other programs' spellings brought to those of the table of fields."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from impasto.checkpoints.sources import NamedFile
from impasto.errors import RequestError
from impasto.pipeline.png_text.migrate import migrated
from impasto.pipeline.png_text.syntax import FIRST_PASS_FIELD, MAIN_FIELDS, parse_fields, parse_parameters, parse_title
from impasto.pipeline.request import MAX_HIRES_SCALE
from impasto.text.syntax import PromptSyntax

_CONTROL = re.compile(r"ControlNet \d")
_LATENT_CELL = 8


@dataclass(frozen=True)
class Recipe:
    prompt: str
    negative_prompt: str
    fields: dict[str, str]
    picture_size: tuple[int, int] | None = None
    text: str = ""  # as it was recorded

    @staticmethod
    def parse(text: str, picture_size: tuple[int, int] | None = None, as_typed: bool | None = None) -> "Recipe":
        prompt, negative, fields = migrated(*parse_parameters(text), as_typed)
        return Recipe(prompt, negative, _respelled(fields), picture_size, text)

    def spelled_for(self, syntax: PromptSyntax) -> "Recipe":
        """The recipe with its prompts spelled for the model that is to read them, once that is known."""
        return Recipe.parse(self.text, self.picture_size, syntax.as_typed)

    @staticmethod
    def of(picture: Image.Image, name: str) -> "Recipe":
        """The recipe of a picture that `read_picture` gave. `name` is what an error calls the picture."""
        recipe = Recipe.parse(picture.info.get("parameters", ""), picture.size)
        if not recipe.fields.keys() & MAIN_FIELDS:
            cause = "Editors and websites often remove them, so look for the original file"
            if picture.info.keys() & {"prompt", "workflow"}:
                cause = "It holds a ComfyUI graph, but none in which a text prompt leads to one of ComfyUI's samplers"
            raise RequestError(f"{name[:300]} holds no parameters. {cause}. To start from its pixels, use -i.")
        return recipe

    @property
    def is_hires(self) -> bool:
        return any(key.startswith(("Hires ", "First pass size")) for key in self.fields)

    @property
    def is_from_image(self) -> bool:
        return FIRST_PASS_FIELD in self.fields or ("Denoising strength" in self.fields and not self.is_hires)

    @property
    def units(self) -> dict[str, dict[str, str]]:
        """Each ControlNet's own fields, by the key of the field that holds them."""
        # Impasto leaves out the plain type, and its first release ran every ControlNet as one.
        implied = {"Control Type": "plain"} if self.fields.get("Version", "").startswith("Impasto") else {}
        return {key: implied | parse_fields(self.fields[key]) for key in sorted(self.fields) if _CONTROL.fullmatch(key)}

    @property
    def adapters(self) -> dict[str, dict[str, str]]:
        """Each IP-Adapter's own fields, likewise."""
        return {key: parse_fields(self.fields[key]) for key in sorted(self.numbered("IP-Adapter"))}

    def numbered(self, key: str) -> list[str]:
        """The keys "KEY 1", "KEY 2" and so on that the picture has."""
        return [each for each in self.fields if re.fullmatch(rf"{re.escape(key)} \d", each)]

    def file(self, key: str) -> NamedFile:
        """The file that a field names. Its hash is in a field of its own, or follows the name."""
        return named_file(self.fields.get(key, ""), self.fields.get(f"{key} hash"))


def named_file(value: str, digest: str | None = None) -> NamedFile:
    name, own = parse_title(value)
    digest = (digest or "").lower()
    return NamedFile(name, digest if re.fullmatch("[0-9a-f]{8,64}", digest) else own)


def _respelled(fields: dict[str, str]) -> dict[str, str]:
    if "Model hash" in fields:
        fields.setdefault("Model", "")  # A1111 can be told to leave the name out
    if "VAE hash" in fields:
        fields.setdefault("VAE", "")
    if fields.get("Hires upscaler") == "None":
        fields["Hires upscaler"] = "Lanczos"  # which is what A1111 runs for it
    if fields.get("VAE Decoder") == "TAESD":
        fields.setdefault("TAESD", "")
    with suppress(KeyError, ValueError, ZeroDivisionError, OverflowError):
        if "First pass size" in fields and all(_sides(fields["First pass size"])):  # A1111 before 2023
            fields["Hires resize"], fields["Size"] = fields["Size"], fields.pop("First pass size")
        pairs = [pair for pair in zip(_sides(fields["Hires resize"]), _sides(fields["Size"]), strict=True) if pair[0]]
        scale = math.ceil(max(target / side for target, side in pairs) * 1e6) / 1e6  # up, since sides round down
        if 1 <= scale <= MAX_HIRES_SCALE and all(
            int(side * scale) // _LATENT_CELL == target // _LATENT_CELL for target, side in pairs
        ):
            fields["Hires upscale"] = f"{scale:.10g}"
            del fields["Hires resize"]
    return fields


def _sides(size: str) -> list[int]:
    return [int(side) for side in size.split("x")]
