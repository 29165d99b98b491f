"""Changes what a host's object does by giving it a subclass for a class, as torch's `parametrize` does."""

from functools import cache
from typing import Any


class _Alias(type):
    """Its classes equal their base, because diffusers' `from_pipe` refuses a component of any other type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[1]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[1])

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        """`type(pipe)(**pipe.components)` makes a plain one."""
        return cls.__bases__[1](*arguments, **options)


def extend(instance: Any, mixin: type) -> None:
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(mixin, instance.__class__)


def plain(instance: object) -> Any:
    """The class that it had before."""
    return type(instance).__bases__[1]


def reduced(instance: object) -> tuple[Any, ...]:
    """For `__reduce_ex__`: copies and pickles get the plain class."""
    return object.__new__, (plain(instance),), object.__reduce_ex__(instance, 2)[2]


@cache
def _subclass(mixin: type, base: Any) -> type:
    """Under the base's name, which diffusers writes into saved models."""
    alias = type("Alias", (_Alias, type(base)), {})
    made: type = alias(base.__name__, (mixin, base), {"__module__": base.__module__})
    return made
