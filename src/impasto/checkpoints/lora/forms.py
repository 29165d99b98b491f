"""From the tensors that a LoRA file has for one layer to the changes that they make. Only shapes are looked at."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from impasto.tensors.files.tensor_file import FileTensor
from impasto.tensors.patches import (
    Addition,
    ColumnSquares,
    Difference,
    Excerpt,
    Hadamard,
    Kronecker,
    LowRank,
    Patch,
    Replacement,
    Rescaled,
    Tucker,
)
from impasto.tensors.stored import StoredTensor

MAX_RANK = 4096  # bounds the memory that a merge takes; published LoRAs stay far below it

Roles = Mapping[str, FileTensor]
ScaleOf = Callable[[int | None], float]  # from the rank, which a change that is stored whole does not have


class MisfitError(Exception):
    """The tensors of a layer do not fit each other."""


class LayerChange(NamedTuple):
    parameter: str  # weight or bias
    shape: tuple[int, int]  # [first axis, all others]
    addition: Addition | None
    magnitude: FileTensor | None = None
    per_input: bool = False
    whole: FileTensor | None = None  # in place of an addition

    @property
    def tensors(self) -> list[StoredTensor]:
        factors = self.addition.factors.values() if self.addition else ()
        return [*factors, *filter(None, (self.magnitude, self.whole))]

    def at(self, strength: float, first: int | None = None, squares: ColumnSquares | None = None) -> Patch:
        """The patch for a weight of this change's shape or, with `first`, for a smaller one that starts at that row."""
        if self.whole is not None:  # whatever the strength, as in diffusers and ComfyUI
            return Replacement(self.whole, first or 0)
        assert self.addition
        if self.magnitude is not None:
            return Rescaled(self.addition, self.magnitude, self.per_input, strength, first or 0, squares)
        addition = type(self.addition)(self.addition.factors, self.addition.scale * strength)
        return addition if first is None else Excerpt(addition, first)


class _Matrix(NamedTuple):
    rows: int
    columns: int
    rank: int | None
    factors: Roles


def changes(roles: Roles, scale_of: ScaleOf) -> Iterator[LayerChange]:
    """Tensors that make up no whole change are passed over."""
    if "set_weight" in roles:
        yield LayerChange("weight", _sides(roles["set_weight"]), None, whole=roles["set_weight"])
    kind, matrix = _form(roles)
    if matrix:
        scale = scale_of(matrix.rank)
        yield _with_magnitude(LayerChange("weight", matrix[:2], kind(matrix.factors, scale)), roles)
        if "up_bias" in roles:
            yield _difference("bias", roles["up_bias"], scale)
    for role, parameter in (("diff", "weight"), ("diff_b", "bias")):
        if role in roles:
            yield _difference(parameter, roles[role], 1.0)


def _form(roles: Roles) -> tuple[type[Addition], _Matrix | None]:
    if "up" in roles and "down" in roles:
        factors = {role: roles[role] for role in ("up", "mid", "down") if role in roles}
        return Tucker if "mid" in roles else LowRank, _product(factors, _sides(roles["up"]), "mid", "down")
    if (one := _lycoris(roles, "hada", "1")) and (two := _lycoris(roles, "hada", "2")):
        if one[:2] != two[:2]:
            raise MisfitError
        return Hadamard, one._replace(factors={**one.factors, **two.factors})
    if (one := _lycoris(roles, "lokr", "1")) and (two := _lycoris(roles, "lokr", "2")):
        factors = {**one.factors, **two.factors}
        return Kronecker, _Matrix(one.rows * two.rows, one.columns * two.columns, two.rank or one.rank, factors)
    return Difference, None


def _lycoris(roles: Roles, method: str, number: str) -> _Matrix | None:
    whole, first, second, core = f"w{number}", f"w{number}_a", f"w{number}_b", f"t{number}"
    if (tensor := roles.get(f"{method}_{whole}")) is not None:
        return _Matrix(*_sides(tensor), None, {whole: tensor})
    factors = {role: roles[key] for role in (first, second, core) if (key := f"{method}_{role}") in roles}
    if first not in factors or second not in factors:
        return None
    height, width = _sides(factors[first])
    return _product(factors, (width, height) if core in factors else (height, width), core, second)


def _product(factors: Roles, first: tuple[int, int], core: str, second: str) -> _Matrix:
    (rows, inner), (rank, columns) = first, _sides(factors[second])
    ranks = (rank, rank)
    if core in factors:
        ranks = (inner, rank)
        columns *= _sides(factors[core])[1] // rank
        if factors[core].shape[:2] != ranks:
            raise MisfitError
    if inner != ranks[0] or max(ranks) > MAX_RANK:
        raise MisfitError
    return _Matrix(rows, columns, rank, factors)


def _difference(parameter: str, tensor: FileTensor, scale: float) -> LayerChange:
    return LayerChange(parameter, _sides(tensor), Difference({"difference": tensor}, scale))


def _with_magnitude(change: LayerChange, roles: Roles) -> LayerChange:
    """LyCORIS keeps DoRA's magnitudes as [out, 1...] or [1, in, 1...]; PEFT's are per output whatever their shape."""
    if (magnitude := roles.get("magnitude_vector") or roles.get("dora_scale")) is None:
        return change
    (rows, columns), (height, width) = change.shape, _sides(magnitude)
    kernels = (1, 9) if len(magnitude.shape) > 2 else (1,)
    per_input = "magnitude_vector" not in roles and height == 1 and any(width * area == columns for area in kernels)
    if not per_input and height * width != rows:
        raise MisfitError
    return change._replace(magnitude=magnitude, per_input=per_input)


def _sides(tensor: FileTensor) -> tuple[int, int]:
    shape = tensor.shape
    if not shape or 0 in shape:
        raise MisfitError
    return shape[0], math.prod(shape[1:])
