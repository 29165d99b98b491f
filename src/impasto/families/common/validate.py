"""Checks a network's config, and its tensors against its graph. Every loader ends here.

An `UnusableError` says what is wrong without saying where; `naming` adds the file.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from impasto.errors import ModelError
from impasto.families.common.key_names import Named
from impasto.graph.graph import Graph
from impasto.tensors.files.tensor_file import FileTensor

MAX_LEVELS = 6
MAX_BLOCKS = 8  # residual blocks in a level
MAX_LAYERS = 64  # transformer layers in a block or a text encoder

ConfigT = TypeVar("ConfigT")
Shapes = Mapping[str, tuple[int, ...]]


class UnusableError(Exception):
    pass


@contextmanager
def naming(source: object) -> Iterator[None]:
    try:
        yield
    except UnusableError as error:
        raise ModelError(f"{source}: {error}") from None


def unsupported(what: str) -> UnusableError:
    return UnusableError(f"{what} is not supported yet. Use a plain SD 1, SD 2 or SDXL model.")


def damaged(how: str) -> UnusableError:
    return UnusableError(f"{how}. The model is damaged or of an unknown design; download it again or use another.")


@dataclass(frozen=True)
class Network(Generic[ConfigT]):
    config: ConfigT
    tensors: Named  # those that the graphs read, and no others
    spare: Named = field(default_factory=dict)  # layers that no job runs, which `convert` keeps for other programs


def checked_whole(network: str, shapes: Shapes, tensors: Named) -> dict[str, FileTensor]:
    """As `checked`, but a spare tensor is an error. Add-ons' many variants differ by a few more layers."""
    used = checked(network, shapes, tensors)
    require_known(network, tensors, used)
    return used


def require_known(network: str, tensors: Named, known: Collection[str], unused: str = "") -> None:
    """Refuse a tensor that is neither `known` nor matched by the pattern `unused`: it may be a layer left out."""
    if spare := sorted(name for name in tensors if name not in known and not re.fullmatch(unused, name)):
        raise UnusableError(
            f"this {network} is a variant that is not supported: it has {len(spare)} unknown tensors, "
            f"such as {tensors[spare[0]].key[:100]!a}. Use a plain one."
        )


def require_within(what: str, count: int, limit: int) -> None:
    if not 1 <= count <= limit:
        raise damaged(f"there are {count} {what}, outside the limits of 1 to {limit}")


def require_divisible(network: str, channels: int, parts: int, what: str) -> None:
    if not channels or not parts or channels % parts:
        raise damaged(f"the {network}'s {channels} channels do not divide into {parts} {what}")


def shapes_of(*graphs: Graph) -> Shapes:
    return {weight.names[0]: weight.shape for graph in graphs for weight in graph.weights}


def checked(network: str, shapes: Shapes, tensors: Named) -> dict[str, FileTensor]:
    """The tensors that `shapes` lists, once each is known to be there, readable and of that shape."""
    if missing := [name for name in shapes if name not in tensors]:
        raise damaged(f"the {network} lacks {missing[0]}" + (f" and {len(missing) - 1} more" if missing[1:] else ""))
    for name, shape in shapes.items():
        tensor = tensors[name]
        if not tensor.is_readable:
            raise UnusableError(
                f"{tensor.key} is stored as {tensor.stored[:20]!a}, which is not supported. Use a float16 file."
            )
        if tensor.shape != shape and (len(shape) != 2 or tensor.shape != (*shape, 1, 1)):
            raise damaged(f"{tensor.key} has shape {list(tensor.shape)} where the {network} needs {list(shape)}")
    return {name: tensors[name] for name in shapes}
