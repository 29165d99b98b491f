"""What a card's kernels would compile, found without compiling."""

import torch

from impasto.backends.cuda import dispatch
from impasto.backends.cuda.modules import ModuleLaunch
from impasto.backends.cuda.sample_sites import empty_site
from impasto.backends.cuda.spares import Spares
from impasto.graph.passes import optimise
from impasto.graph.signature import signature


def triton_key(launch):
    """Triton specialises on types, on constants, and on whether an integer is 1 or it or an address divides by 16."""
    options = getattr(launch.kernel, "kwargs", None) or vars(launch.kernel)  # the interpreter keeps them apart

    def seen(name, argument):
        if isinstance(argument, tuple):
            return tuple(seen(name, each) for each in argument)
        if hasattr(argument, "block_shape"):  # a tensor descriptor
            return argument.base.dtype, *argument.block_shape
        if isinstance(argument, torch.Tensor):
            return argument.dtype, argument.storage_offset() * argument.itemsize % 16 == 0
        if isinstance(argument, int) and name not in (options.get("do_not_specialize") or ()):
            return argument == 1, argument % 16 == 0
        return type(argument)

    return launch.kernel, *map(seen, launch.kernel.arg_names, launch.arguments), *launch.constants.items()


def compiled_for(graph, card, precision):
    """What the default kernels of a graph's ops give to Triton and NVRTC."""
    found, fused = set(), optimise(graph, lambda op: dispatch.accepts(op, precision, card))
    for op in {signature(op): op for op in fused.ops}.values():
        kernel = dispatch.candidates(op, precision, card)[0]
        for launch in kernel.launches(empty_site(op, precision, card, kernel.scratch_bytes)):
            if isinstance(launch, ModuleLaunch):
                found |= launch.modules
            elif isinstance(launch, Spares):
                found.update(map(triton_key, launch.launches()))
            elif hasattr(launch, "constants"):
                found.add(triton_key(launch))
    return found
