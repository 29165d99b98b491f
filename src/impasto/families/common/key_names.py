"""Renaming the tensors of a file to the names that the graphs use."""

from collections.abc import Mapping

from impasto.tensors.files.tensor_file import FileTensor

Named = Mapping[str, FileTensor]


def under(tensors: Named, prefix: str) -> Named:
    return {name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def with_modules(tensors: Named, modules: Mapping[str, str]) -> Named:
    """The tensors with their `modules` renamed. A module is the part of a name before its last dot."""
    return {with_module(name, modules): tensor for name, tensor in tensors.items()}


def with_module(name: str, modules: Mapping[str, str]) -> str:
    module, dot, parameter = name.rpartition(".")
    return f"{modules.get(module, module)}{dot}{parameter}"
