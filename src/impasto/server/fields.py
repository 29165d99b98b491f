"""The base of request bodies: a field is used, or has no effect on the picture, or is refused by name."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from impasto.server.http_errors import unsupported

_MOST_NAMED = 20


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, protected_namespaces=())

    HARMLESS: ClassVar[Collection[str]] = ()  # fields that never change a picture
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # fields, with the values at which they change nothing
    IGNORES_UNKNOWN: ClassVar[bool] = False  # otherwise an unknown field must be empty, zero or false

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def neutral_values(self) -> Mapping[str, tuple[Any, ...]]:
        return self.NEUTRAL

    def refuse_others(self, within: str = "") -> list[str]:
        """Refuse the undeclared fields that could change a picture, and give a note on those that are ignored."""
        neutral, unknown = self.neutral_values(), []
        for name, value in (self.model_extra or {}).items():
            if name in neutral:
                if value not in neutral[name]:
                    raise unsupported(within + name, value, f"Leave it out, or send {neutral[name][0]!r}.")
            elif value and name not in self.HARMLESS:
                if not self.IGNORES_UNKNOWN:
                    raise unsupported(within + name, value)
                unknown.append(within + ascii(name[:60])[1:-1])
        return [f"Unknown fields are ignored, as in A1111: {', '.join(unknown[:_MOST_NAMED])}."] if unknown else []
