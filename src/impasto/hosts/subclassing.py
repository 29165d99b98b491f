"""Changes what a host's object does by giving it a subclass for a class, as torch's `parametrize` does."""

from functools import cache, wraps
from typing import Any


class _EqualToBase(type):
    """A metaclass whose classes equal their base, because diffusers' `from_pipe` refuses any other type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[1]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[1])

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        """Make an instance of the base, so that `type(pipe)(**pipe.components)` is a plain pipeline."""
        return cls.__bases__[1](*arguments, **options)


def extend(instance: Any, mixin: type) -> None:
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(mixin, instance.__class__)


def original_class(instance: object) -> Any:
    """The class that the instance had before `extend`."""
    return type(instance).__bases__[1]


def reduce_to_original(instance: object) -> tuple[Any, ...]:
    """A result for `__reduce_ex__` that gives copies and pickles the original class."""
    return object.__new__, (original_class(instance),), object.__reduce_ex__(instance, 2)[2]


@cache
def _subclass(mixin: type, base: Any) -> type:
    """The subclass of `mixin` and `base`. It keeps the base's name, which diffusers writes into saved models."""
    alias = type("Alias", (_EqualToBase, type(base)), {})
    members: dict[str, Any] = {"__module__": base.__module__}
    if forward := getattr(mixin, "forward", None):  # modular pipelines pass only what its signature names
        members["forward"] = wraps(base.forward)(lambda *arguments, **options: forward(*arguments, **options))
    subclass: type = alias(base.__name__, (mixin, base), members)
    return subclass
