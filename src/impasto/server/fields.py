"""The base of request bodies: a field is used, or has no effect on the picture, or is refused by name."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from impasto.server.http_errors import unsupported


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, protected_namespaces=())

    HARMLESS: ClassVar[Collection[str]] = ()  # fields that never change a picture
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # fields, with the values at which they change nothing

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def refuse_others(self, within: str = "") -> None:
        """Refuse the undeclared fields that could change a picture. An unknown one must be empty, zero or false."""
        for name, value in (self.model_extra or {}).items():
            if name in self.NEUTRAL:
                if value not in self.NEUTRAL[name]:
                    raise unsupported(within + name, value, f"Leave it out, or send {self.NEUTRAL[name][0]!r}.")
            elif value and name not in self.HARMLESS:
                raise unsupported(within + name, value)
