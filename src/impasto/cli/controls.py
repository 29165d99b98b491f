"""Turns `--control` and the flags that go with it into the API's `Control` objects."""

from collections.abc import Mapping
from typing import Any

from impasto.errors import RequestError
from impasto.pipeline.request import Control


def given_controls(params: Mapping[str, Any], recorded: Mapping[int, Mapping[str, Any]] | None = None) -> list[Control]:
    """The ControlNets that a command's parameters ask for.

    `recorded` holds each one's settings as read from a picture. Flags take precedence over those.
    """
    files = params["control"] or ()
    if len(files) % 2:
        raise RequestError("--control takes two values. Write --control MODEL IMAGE.")
    pairs = list(zip(files[::2], files[1::2], strict=True))
    all_settings = [dict((recorded or {}).get(number, {})) for number in range(len(pairs))]
    for name in ("weight", "start", "end", "preprocessor", "type", "mode"):
        values = list(params.get(f"control_{name}") or ())
        if values and not pairs:
            raise RequestError(f"--control-{name} was given without a ControlNet. Add --control MODEL IMAGE.")
        if len(values) not in (0, 1, len(pairs)):
            raise RequestError(
                f"--control-{name} was given {len(values)} times and --control {len(pairs)}. "
                "Give it once for all, or once for each."
            )
        for settings, value in zip(all_settings, values * len(pairs), strict=False):
            settings[name] = value
    return [Control(*pair, **settings) for pair, settings in zip(pairs, all_settings, strict=True)]
