"""Messages as clients get them: with the API's names in place of flags, and without the paths of this machine."""

import json
import os
import re
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from impasto._advice import usable_advice, with_flags_renamed
from impasto._files import home, user_path
from impasto._shell import words_of
from impasto.server.model_index import ModelIndex

# The flags that a request, a ControlNet unit or /sdapi/v1/options, has a field for.
FIELDS = {
    "--attention": "attention",
    "--cfg-scale": "cfg_scale",
    "--cfg-rescale": "cfg_rescale",
    "--control-type": "control_type",
    "--freeu": "freeu",
    "--freeu-version": "freeu_version",
    "--guidance": "guidance",
    "--hires-height": "hr_resize_y",
    "--hires-negative-prompt": "hr_negative_prompt",
    "--hires-prompt": "hr_prompt",
    "--hires-scale": "hr_scale",
    "--hires-steps": "hr_second_pass_steps",
    "--hires-strength": "denoising_strength",
    "--hires-upscaler": "hr_upscaler",
    "--hires-width": "hr_resize_x",
    "--image-encoder": "image_encoder",
    "--mask": "mask",
    "--mask-blur": "mask_blur",
    "--only-masked": "inpaint_full_res",
    "--outpaint": "outpaint",
    "--pag-scale": "pag_scale",
    "--reference": "reference",
    "--refiner": "refiner_checkpoint",
    "--refiner-switch": "refiner_switch_at",
    "--sampler": "sampler_name",
    "--scheduler": "scheduler",
    "--seamless": "seamless",
    "--shift": "shift",
    "--step-cache": "step_cache",
    "--steps": "steps",
    "--strength": "denoising_strength",
    "--text-encoder": "text_encoders",
    "--tile-overlap": "tile_overlap",
    "--tile-size": "tile_size",
    "--vae": "sd_vae",
    "--variant": "variant",
    "--variation-seed": "variation_seed",
    "--variation-strength": "variation_strength",
    "-i": "init_images",
}
# The flags of `impasto serve` that messages name. Advice that names any other flag is left out.
SERVER_FLAGS = (
    *("--allow-host", "--allow-origin", "--conv", "--device", "--max-memory", "--models", "--outputs", "--precision"),
    "--replicas",
    *("--type", "-m", "-t"),
)
_PHRASES = {
    r"--vae: a file, .* such as \S+(?=\.)": "--vae, from among /sdapi/v1/sd-vae",
    r"(\bPass .*) with -m\b": r"\1 as sd_model_checkpoint",
    r"architecture \(-m\), --device or --precision": "architecture, device or precision",
    rf"\b(?:Pass|Use|Try) (?=(another )?({'|'.join(SERVER_FLAGS)})\b)": "Start the server with ",
    rf"\b(?:pass|use|try) (?=(another )?({'|'.join(SERVER_FLAGS)})\b)": "start the server with ",
}
_MOST_REMEMBERED = 64
_BUILD_COMMAND = re.compile(r"(?<=: )impasto build .*")
_PATH_START = r"(?<![^\s'\"`(\[=,])(?!/(?:sdapi/v1|impasto/v1|v1|controlnet)/)"  # and not a route's
_FOLDER = r"[\\/]+[^\s\\/]+"


class ClientText:
    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index
        self._rewritten = lru_cache(_MOST_REMEMBERED)(self._rewrite)  # most jobs have the same notes

    def __call__(self, text: str) -> str:
        """A note, an error or a line of progress, for a client."""
        return self._rewritten(text) if re.search(r"[-/\\]|impasto build", text) else text

    def _rewrite(self, text: str) -> str:
        lines = text.split("\n")
        tuning = [n for n, line in enumerate(lines) if n and _BUILD_COMMAND.search(line)]
        advice = [_BUILD_COMMAND.sub(lambda found: self._build_route(found[0]), lines[n]) for n in tuning]
        text = self._without_paths("\n".join(line for n, line in enumerate(lines) if n not in tuning))
        for phrase, replacement in _PHRASES.items():
            text = re.sub(phrase, replacement, text)
        text = usable_advice(text, lambda flag: flag in FIELDS or flag in SERVER_FLAGS)
        return "\n".join([with_flags_renamed(text, lambda flag: FIELDS.get(flag, flag)), *advice])

    def of_json(self, value: Any) -> Any:
        """A report for a client. A `build_command` gets a `build_request` beside it, and goes if it has a path."""
        if isinstance(value, list):
            return list(map(self.of_json, value))
        if not isinstance(value, dict):
            return self(value) if isinstance(value, str) else value
        public = {key: self.of_json(item) for key, item in value.items()}
        if "build_command" in value:
            command = value["build_command"]
            public["build_request"] = command and self._build_request(command)
            public["build_command"] = None if command and any(map(os.path.isabs, words_of(command))) else command
        return public

    def _build_route(self, command: str) -> str:
        return f"POST /impasto/v1/builds {json.dumps(self._build_request(command))}"

    def _build_request(self, command: str) -> dict[str, list[str]]:
        """The body for /impasto/v1/builds that does what this `impasto build` would. The device is the server's."""
        words = []
        with suppress(ValueError):  # a line break in a file's name has cut the command short
            words = words_of(command)[2:]
        named = [word for word in words[:1] if word != "--profile"]
        return {
            "models": [self._model_index.name_of(Path(word)) for word in named],
            "profiles": [spec for flag, spec in pairwise(words) if flag == "--profile"],
        }

    def _without_paths(self, text: str) -> str:
        """Known folders become their names, and any other path keeps only its last part.

        The disk is never asked, or a client could learn which folders exist from how its own words come back.
        """
        names = {folder: folder.name for folder in self._model_index.private_folders} | {home(): "IMPASTO_HOME"}
        for folder in sorted(names, key=lambda folder: -len(folder.parts)):
            if folder.is_absolute() and folder.name:
                text = names[folder].join(re.split(rf"{_PATH_START}{re.escape(str(folder))}(?![\w-]|\.\w)", text))
        # Folders with a space in their names are found only if they are known.
        known = (re.escape(str(folder)) for folder in (Path(__file__).parents[1], user_path("~")) if folder.name)
        return re.sub(rf"{_PATH_START}(?:{'|'.join(known)}|(?:[A-Za-z]:)?{_FOLDER})(?:{_FOLDER})*[\\/]+", ".../", text)
