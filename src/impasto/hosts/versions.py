"""Tells whether a host is one that a plug-in knows. That goes by what it offers, since forks share version numbers."""

import importlib
from collections.abc import Mapping
from operator import attrgetter


def first_missing(needed: Mapping[str, str]) -> str | None:
    """The first of these that the host lacks. Each module's names, which may have dots, are parted by spaces."""
    for module, names in needed.items():
        for name in names.split():
            try:
                attrgetter(name)(importlib.import_module(module))
            except (ImportError, AttributeError):
                return f"{module}.{name}"
    return None


def unknown_host(title: str, missing: str) -> str:
    return f"This {title} has no {missing}, so it is not one that Impasto knows. It runs as it would without Impasto."
