"""The JSON files of a diffusers folder, read without trusting their types."""

import json
from collections.abc import Collection, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from impasto.errors import ModelError

SILU_NAMES = ("silu", "swish")
MAX_BYTES = 1 << 20
_MAX_NUMBER = 1 << 20


class JsonConfig:
    def __init__(self, path: Path, *, optional: bool = False) -> None:
        self.path = path
        self.values: dict[str, Any] = {}
        if not path.is_file():
            if optional:
                return
            raise ModelError(f"{path} is missing. Download the whole folder.")
        try:
            with path.open("rb") as stream:
                text = stream.read(MAX_BYTES + 1)
            if len(text) > MAX_BYTES:
                raise ModelError(f"{path} is larger than the limit for a config, {MAX_BYTES:,} bytes.")
            self.values = json.loads(text)  # from bytes, so that a BOM or UTF-16 is understood
            if not isinstance(self.values, dict):
                raise ValueError("expected an object")
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON ({error}). Mend it or download it again.") from error

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str) -> "JsonConfig":
        """These settings, overridden by those in the object under `key`."""
        if not isinstance(own := self.get(key, {}), dict):
            raise self.refusal(key)
        nested = copy(self)
        nested.values = self.values | own
        return nested

    def refusal(self, key: str) -> ModelError:
        value = json.dumps(self.values.get(key))
        return ModelError(
            f"{self.path}: {key} = {value[:80]} is not supported. Use a model that keeps its published config."
        )

    def require(self, fixed: Mapping[str, Any]) -> None:
        """Refuse any of these options that is not absent, null or at the one value that is implemented."""
        for key, value in fixed.items():
            given = self.get(key, value)
            if any(item != value for item in (given if isinstance(given, list) and given else [given])):
                raise self.refusal(key)

    def choice(self, key: str, default: Any, choices: Collection[Any]) -> Any:
        if (value := self.get(key, default)) not in tuple(choices):
            raise self.refusal(key)
        return value

    def count(self, key: str, default: int) -> int:
        return self.as_count(key, self.get(key, default)) if self.get(key) is not None else default

    def as_count(self, key: str, value: Any, limit: int = _MAX_NUMBER) -> int:
        if type(value) is not int or not 1 <= value <= limit:
            raise self.refusal(key)
        return value

    def number(self, key: str, default: float, *, below: float = _MAX_NUMBER) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < below:
            raise self.refusal(key)
        return float(value)

    def spread(self, key: str, value: Any, length: int) -> list[Any]:
        """A value for each of `length` places, from one for all or a list that is long enough."""
        if not isinstance(value, list):
            return [value] * length
        if len(value) < length:
            raise self.refusal(key)
        return value[:length]

    def counts(self, key: str, default: list[int], limit: int) -> list[int]:
        values = self.get(key, default)
        if not isinstance(values, list) or not 1 <= len(values) <= limit:
            raise self.refusal(key)
        return [self.as_count(key, value) for value in values]
