"""How a file's modules map to a graph's layers, where files fuse the layers in different ways.

A graph has the finest layers that any file has. Each module of a file is then a stack of their rows, so one table
serves for reading weights, for placing LoRAs and for writing files.
"""

from collections.abc import Collection, Mapping

from impasto.families.common.key_names import Named
from impasto.families.common.validate import MAX_LAYERS, Shapes, damaged
from impasto.tensors.files.tensor_file import FileTensor

# For each module of a file, the layers that it stacks. Those that a model does not have are left out of the stack.
LayerMap = Mapping[str, tuple[str, ...]]


def layer_map(modules: Mapping[str, str], file_path: str = "", graph_path: str = "") -> dict[str, tuple[str, ...]]:
    """A map for modules below these paths, in which # stands for any block's number. Layers are parted by spaces."""
    numbers = map(str, range(MAX_LAYERS)) if "#" in file_path else [""]
    return {
        file_path.replace("#", number) + module: tuple(graph_path.replace("#", number) + x for x in layers.split())
        for number in numbers
        for module, layers in modules.items()
    }


def by_last_layer(tensors: Named, layers: LayerMap) -> Named:
    """The tensors whole, each named for the last layer that it stacks. That shows a model's sizes in any naming."""
    split = ((*name.rpartition(".")[::2], tensor) for name, tensor in tensors.items())
    return {f"{layers.get(module, (module,))[-1]}.{parameter}": tensor for module, parameter, tensor in split}


def stacked_in(layers: LayerMap, module: str, parameter: str, names: Collection[str]) -> list[str]:
    """Those of a graph's tensors, `names`, that one tensor of a file holds."""
    return [name for layer in layers.get(module, (module,)) if (name := f"{layer}.{parameter}") in names]


def unstacked(tensors: Named, layers: LayerMap, shapes: Shapes) -> dict[str, FileTensor]:
    """The tensors under the graph's names, cut into its layers. One that the graph has no place for keeps its name."""
    result: dict[str, FileTensor] = {}
    for name, tensor in tensors.items():
        names = stacked_in(layers, *name.rpartition(".")[::2], shapes) or [name]
        parts = [tensor]
        if names[1:]:
            rows = [shapes[each][0] for each in names]
            if tensor.shape[:1] != (sum(rows),):
                raise damaged(f"{tensor.key} has shape {list(tensor.shape)} where {sum(rows)} rows are needed")
            parts = tensor.split(rows)
        if twice := next((each for each in names if each in result), None):
            raise damaged(f"{tensor.key} and {result[twice].key} are the same layer")
        result.update(zip(names, parts, strict=True))
    return result


def stacks_of(names: Collection[str], layers: LayerMap) -> dict[str, list[str]]:
    """For each tensor of a file, those of a graph's tensors, `names`, that it stacks. It undoes `unstacked`."""
    stacks = {
        f"{module}.{parameter}": own
        for module in layers
        for parameter in ("weight", "bias")
        if (own := stacked_in(layers, module, parameter, names))
    }
    stacked = {name for own in stacks.values() for name in own}
    return stacks | {name: [name] for name in names if name not in stacked}


def with_parameter(name: str) -> str:
    """A tensor's name, ending in its parameter's. Some code calls a norm's gain its scale, and a token has none."""
    return name if name.endswith((".weight", ".bias")) else f"{name.removesuffix('.scale')}.weight"
