"""A name for a configuration that has no published one."""

import hashlib
import json
from dataclasses import fields, is_dataclass


def config_key(kind: str, config: object) -> str:
    return f"{kind}-" + hashlib.sha256(json.dumps(_settings(config), sort_keys=True).encode()).hexdigest()[:10]


def _settings(value: object) -> object:
    """Fields at their defaults are left out, so that adding one to a config orphans no engine."""
    if is_dataclass(value):
        return {f.name: _settings(setting) for f in fields(value) if (setting := getattr(value, f.name)) != f.default}
    return [_settings(item) for item in value] if isinstance(value, tuple) else value
