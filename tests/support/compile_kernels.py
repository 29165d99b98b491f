"""Compiles the Triton kernels of real networks for cards that need not be there, and prints their shared memory.

    python -m support.compile_kernels sd15 f16 dealt 80 86

With `all`, machine code is made for every block shape on every card. With `dealt`, a kernel's block shapes are dealt
out among the cards, so that every card gets at least one and every shape goes to some card. Shared memory is settled in
a quarter of the time, so the other shapes are taken that far, except where 8.6 stands for the card. Only
8.6, which has the least shared memory, is dealt the transformers' kernels.

It is a program of its own because Triton chooses between compiling and interpreting once per process.
"""

import gc
import json
import sys
from functools import partial
from itertools import groupby

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options

from impasto.backends.cuda import dispatch
from impasto.backends.cuda.sample_sites import empty_site
from impasto.backends.cuda.triton_kernels.common import TritonLaunch
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.passes import optimise
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.signature import signature
from impasto.models.clip import clip
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder
from support.cards import imaginary_card
from support.graphs import small_transformers, transformer_block

LIKE_86 = (80, 89)  # the same instructions but for FP8, and no less shared memory


class Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # kernels remember their target by device

    def get_current_stream(self, device):
        return 0


def launches(card, name, precision, *, transformers):
    architecture = ARCHITECTURES[name]
    graphs = [unet(architecture.unet, 1, side, side, 77, paired=True) for side in (64, 33)]
    graphs += [vae_decoder(architecture.vae, 1, 64, 64), clip(architecture.text_encoders[-1], 2, 2, normed=True)]
    if transformers:
        graphs += [small_transformers(size=128)["flux2"], transformer_block(heads=2, size=128)]
    accepts = partial(dispatch.accepts, precision=precision, card=card)
    fused = [optimise(graph, accepts) for graph in graphs]
    if card.capability >= (8, 9):
        fused.append(optimise(graphs[0], accepts, eight_bits=EightBits("fp8")))
    for op in {signature(op): op for graph in fused for op in graph.ops}.values():
        for kernel in dispatch.candidates(op, precision, card):
            site = empty_site(op, precision, card, kernel.scratch_bytes)
            yield from (launch for launch in kernel.launches(site) if isinstance(launch, TritonLaunch))


class Allocated(Exception):
    """Ends a compilation as soon as its shared memory is known."""


def shared_bytes(launch, *, finish):
    early = []

    def allocate_early(backend, stages, options, language, capability):
        lower = stages["llir"]

        def allocate(module, metadata):
            # The passes that Triton's lowering starts with. They do no harm when it runs them again.
            manager = ir.pass_manager(module.context)
            passes.ttgpuir.add_combine_tensor_select_and_if(manager)
            passes.ttgpuir.add_allocate_warp_groups(manager)
            passes.convert.add_scf_to_cf(manager)
            passes.gluon.add_inliner(manager)
            version = get_ptx_version_from_options(options, capability)
            nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
            manager.run(module, "allocate")
            early.append(module.get_int_attr("ttg.shared"))
            if not finish:
                raise Allocated
            return lower(module, metadata)

        stages["llir"] = allocate

    launch.constants["sanitize_overflow"] = False  # only a debug build keeps these checks, but every build writes them
    triton.knobs.runtime.add_stages_inspection_hook = allocate_early
    try:
        launch.compile(None)
    except Allocated:
        return early[0]
    assert launch.binary.asm["cubin"].startswith(b"\x7fELF")
    assert early in ([], [launch.binary.metadata.shared]), "Triton now allocates in another way"  # none if cached
    return launch.binary.metadata.shared


def label(launch):
    """Channel counts and epilogues change neither the method nor the buffers."""
    keys = ("BM", "BN", "MAIN", "REST", "CAUSAL", "num_warps", "BY_ROW", "GROUP", "HALVES")
    fp8 = any("float8" in str(getattr(argument, "dtype", "")) for argument in launch.arguments)
    kernel = launch.kernel.__name__ + ":fp8" * fp8
    return " ".join([kernel, *(f"{k}={launch.constants[k]}" for k in keys if k in launch.constants)])


def needs(name, precision, capability, hand, hands):
    triton.runtime.driver.set_active(Driver(capability))
    card = imaginary_card(divmod(capability, 10), cublas=True)
    found = launches(card, name, precision, transformers=hands == 1 or capability == 86)
    distinct = {label(launch): launch for launch in found}
    for _, group in groupby(sorted(distinct), key=lambda shape: shape.split()[0]):
        shapes = list(group)
        dealt = shapes[hand % len(shapes) :: hands]
        wanted = [shape for shape in shapes if shape in dealt or capability not in LIKE_86 or ":fp8" in shape]
        yield from ((shape, shared_bytes(distinct[shape], finish=shape in dealt)) for shape in wanted)


def main(name, precision, extent, *capabilities):
    triton.knobs.compilation.disable_line_info = True
    triton.knobs.nvidia.disable_ptxas_opt = extent == "dealt"
    triton.knobs.compilation.store_binary_only = True
    gc.freeze()  # or each collection walks all of torch
    found = {}
    for at, capability in enumerate(capabilities):
        hand, hands = {"all": (0, 1), "dealt": (at, len(capabilities))}[extent]
        found[capability] = dict(needs(name, precision, int(capability), hand, hands))
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
