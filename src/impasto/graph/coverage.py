"""What a set of kernels implements, so that an op or a field that is new to it is refused and never ignored."""

from collections.abc import Mapping

from impasto.errors import DeviceError
from impasto.graph.activations import CODES
from impasto.graph.ops import Op


class UnsupportedOpError(DeviceError):
    """There is no kernel for an op, or for one of its fields."""


class Coverage:
    """For each op that is implemented, the optional fields that are, with spaces between them.

    More words stand for what a value may carry: "moments", and "fp8" or "int8" for a value in that type.
    """

    def __init__(self, owner: str, options: Mapping[type[Op], str], way_out: str = "Try another device.") -> None:
        self._owner, self._way_out = owner, way_out
        self._options = {kind: frozenset(words.split()) for kind, words in options.items()}

    def covers(self, op: Op) -> bool:
        return type(op) in self._options and not self._missing(op)

    def require(self, op: Op) -> None:
        if not self.covers(op):
            fields = f" with {', '.join(sorted(self._missing(op)))}" if type(op) in self._options else ""
            raise UnsupportedOpError(
                f"{self._owner} does not implement the op {type(op).__name__}{fields}, which '{op.name}' needs. "
                f"{self._way_out}"
            )

    def _missing(self, op: Op) -> set[str]:
        needed = op.options
        if (activation := getattr(op, "activation", None)) not in CODES:
            needed.add(f"the activation {activation}")
        for field, value in (("out", op.out), *op.operands.items()):
            if value.moments:
                needed.add("moments")
            if value.is_rounded:
                needed.add(str(value.dtype))
            if value.base and field not in op.takes_views:
                needed.add(f"a view as {field}")
            if (value.dtype == "f32") != (field in op.in_float32):
                needed.add(f"{field} in {value.dtype or 'the precision of activations'}")
        return needed - self._options[type(op)]
