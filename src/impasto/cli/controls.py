"""Turns `--control` and `--ip-adapter`, with the flags that go with each, into the API's objects."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from impasto.errors import RequestError
from impasto.pipeline.request import Control, IPAdapter

UnitT = TypeVar("UnitT", Control, IPAdapter)
Recorded = Sequence[Mapping[str, Any]]  # each unit's settings as read from a picture. Flags take precedence over those


def given_controls(params: Mapping[str, Any], recorded: Recorded = ()) -> list[Control]:
    return _units(Control, "control", "a ControlNet", params, recorded)


def given_adapters(params: Mapping[str, Any], recorded: Recorded = ()) -> list[IPAdapter]:
    return _units(IPAdapter, "ip_adapter", "an IP-Adapter", params, recorded)


def _units(kind: type[UnitT], setting: str, title: str, params: Mapping[str, Any], recorded: Recorded) -> list[UnitT]:
    files, flag = params[setting] or (), f"--{setting.replace('_', '-')}"
    if len(files) % 2:
        raise RequestError(f"{flag} takes two values. Write {flag} MODEL IMAGE.")
    pairs: list[tuple[Any, Any]] = list(zip(files[::2], files[1::2], strict=True))
    names = [each.name for each in fields(kind) if each.kw_only]
    known = [*recorded, *[{}] * len(pairs)][: len(pairs)]
    all_settings = [{name: own[name] for name in names if name in own} for own in known]
    for name in names:
        values = list(params.get(f"{setting}_{name}") or ())
        if values and not pairs:
            raise RequestError(f"{flag}-{name} was given without {title}. Add {flag} MODEL IMAGE.")
        if len(values) not in (0, 1, len(pairs)):
            raise RequestError(
                f"{flag}-{name} was given {len(values)} times and {flag} {len(pairs)}. "
                "Give it once for all, or once for each."
            )
        for settings, value in zip(all_settings, values * len(pairs), strict=False):
            settings[name] = value
    return [kind(*pair, **settings) for pair, settings in zip(pairs, all_settings, strict=True)]
