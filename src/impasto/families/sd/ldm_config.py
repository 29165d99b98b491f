"""The LDM or SGM config that A1111's users put beside a model: a .yaml of the same name."""

import os
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from impasto._text import decode_text
from impasto.errors import ModelError
from impasto.families.training import PREDICTION_NAMES, Prediction

MAX_BYTES = 1 << 16
TRUE = ("true", "True", "TRUE", "yes", "on")
_EMPTY = ("", "null", "~")
_SCALINGS: dict[str, Prediction] = {"EpsScaling": "eps", "VScaling": "v"}
_USUAL_SCALES = (0.18215, 0.13025)


def config_beside(model: Path) -> Path | None:
    """Browsers and Notepad add .txt, which Windows then hides."""
    suffixes = (".yaml", ".yml", ".YAML", f"{model.suffix}.yaml", ".yaml.txt")
    return next(filter(os.path.isfile, (model.parent / (model.stem + suffix) for suffix in suffixes)), None)


class LdmConfig:
    """A model with no config has an empty one."""

    def __init__(self, path: Path | None) -> None:
        self._name = path.name if path else ""
        document = _parse(path) if path else {}
        # People who write one by hand leave out the levels above the line that matters.
        self.params = document | _section(document, "model") | _section(document, "model", "params")
        self.is_whole = "params" in _section(document, "model")

    @property
    def prediction(self) -> Prediction | None:
        """What the config says outright. LDM's have a parameterization, and SGM's a denoiser with a scaling."""
        for key in ("parameterization", "prediction_type"):
            if (stated := self.params.get(key, "")) not in _EMPTY:
                return self._known(key, stated, PREDICTION_NAMES, str.lower)
        if (target := self._denoiser("scaling_config").get("target")) is not None:
            return self._known("scaling", target, _SCALINGS, lambda name: name.rpartition(".")[2])
        return None

    @property
    def schedule(self) -> dict[str, Any]:
        """The fields of `Training` that the config gives, apart from the prediction."""
        discretization = self._denoiser("discretization_config")
        given, fields = self.params | _section(discretization, "params"), dict[str, Any]()
        for key, name in ("linear_start", "beta_start"), ("linear_end", "beta_end"), ("scale_factor", "latent_scale"):
            if given.get(key, "") not in _EMPTY:
                fields[name] = self._number(key, given[key], 1 << 20 if name == "latent_scale" else 1)
        if fields.get("latent_scale") in _USUAL_SCALES:  # so that another family's config, copied over, does no harm
            del fields["latent_scale"]
        target = discretization.get("target")
        if (isinstance(target, str) and "ZeroSNR" in target) or given.get("rescale_betas_zero_snr") in TRUE:
            fields["zero_terminal_snr"] = True
        return fields

    def _denoiser(self, part: str) -> dict[Any, Any]:
        return _section(self.params, "denoiser_config", "params", part)

    def _known(
        self, key: str, value: object, known: Mapping[str, Prediction], tidy: Callable[[str], str]
    ) -> Prediction:
        if isinstance(value, str) and (found := known.get(tidy(value.strip()))):
            return found
        shown = repr(value[-60:]) if isinstance(value, str) else reprlib.repr(value)
        raise ModelError(
            f"{self._name} gives the {key} {shown}, which is not supported. If the model predicts eps, v, x0 or flow, "
            "say which with --prediction."
        )

    def _number(self, key: str, value: Any, below: float) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            if 0 < (number := float(value)) < below:
                return number
        raise ModelError(f"{self._name} gives {key} as {reprlib.repr(value)}. Mend it, or remove the file.")


def _section(values: Any, *keys: str) -> dict[Any, Any]:
    for key in keys:
        values = values.get(key) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}


def _parse(path: Path) -> dict[Any, Any]:
    import yaml

    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError
        # The base loader builds only text, lists and maps. Merge keys, which others expand, could take all memory.
        document = yaml.load(decode_text(data, errors="replace").expandtabs(2), yaml.BaseLoader)
        if not isinstance(document, dict | None):
            raise ValueError
    except OSError as error:
        raise ModelError(f"Cannot read {path.name}, the model's config: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise ModelError(
            f"{path.name} lies beside the model, and is not a config in YAML of at most {MAX_BYTES:,} bytes"
            f"{f' (see its line {mark.line + 1})' if mark else ''}. Mend it, download it again, or remove it."
        ) from error
    return document or {}
