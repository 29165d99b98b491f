"""Compiles the Triton kernels of real networks for cards that need not be there, and prints their shared memory.

    python -m support.compile_kernels sd15 f16 dealt 80 86

With `all`, machine code is made for every block shape on every card. With `bytes`, it is made for every 8-bit product
of the transformers, with each epilogue and tile, and for 8-bit attention. Both work with any Triton from 3.6 on that is
first on PYTHONPATH.

With `dealt`, a kernel's block shapes are dealt out among the cards, and every card gets a product and an attention.
Shared memory is settled in a quarter of the time, so the other tiles are taken that far on 8.6, which has the least.
Only 8.6 is dealt the transformers' kernels. This way needs Triton 3.6.

It is a program of its own because Triton chooses between compiling and interpreting once per process.
"""

import gc
import json
import re
import sys
import warnings
import zlib
from functools import partial
from itertools import groupby

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver
from triton.backends.nvidia.compiler import get_ptx_version_from_options

from impasto.backends.cuda import dispatch
from impasto.backends.cuda.kernel import DTYPES
from impasto.backends.cuda.sample_sites import empty_site
from impasto.backends.cuda.triton_kernels.common import TritonLaunch
from impasto.families.base import DenoiserShape
from impasto.families.registry import published
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.passes import optimise
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.signature import signature
from impasto.models.clip import clip
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder
from support.cards import imaginary_card
from support.graphs import small_transformers, transformer_block

TOKEN_KERNELS = ("_copy_tokens", "_rope", "_rotate_heads")
INSTRUCTIONS = {"fp8": r"mma\S*\.e4m3\.e4m3", "int8": r"mma\S*\.s8\.s8"}


class Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # kernels remember their target by device

    def get_current_stream(self, device):
        return 0


def triton_launches(graphs, card, precision):
    for op in {signature(op): op for graph in graphs for op in graph.ops}.values():
        for kernel in dispatch.candidates(op, precision, card):
            site = empty_site(op, precision, card, kernel.scratch_bytes)
            yield from (launch for launch in kernel.launches(site) if isinstance(launch, TritonLaunch))


def launches(card, name, precision, *, transformers):
    architecture = ARCHITECTURES[name]
    graphs = [unet(architecture.unet, 1, side, side, 77, paired=True) for side in (64, 33)]
    graphs += [vae_decoder(architecture.vae, 1, 64, 64), clip(architecture.text_encoders[-1], 2, 2, normed=True)]
    if transformers:
        graphs += [small_transformers(size=128)["flux2"], transformer_block(heads=2, size=128)]
    accepts = partial(dispatch.accepts, precision=precision, card=card)
    fused = [optimise(graph, accepts) for graph in graphs]
    if card.capability[0] != 9:  # Hopper has its own
        fused += [optimise(graphs[0], accepts, eight_bits=EightBits(kind)) for kind in card.byte_types[:1]]
    return triton_launches(fused, card, precision)


def byte_products(card, precision):
    shape, accepts = DenoiserShape(1, 128, 128, 512), partial(dispatch.accepts, precision=precision, card=card)
    graphs = [published()[name][0].denoiser(shape) for name in ("flux2-klein-4b", "z-image", "flux1")]
    fused = [optimise(graph, accepts, eight_bits=EightBits(kind)) for graph in graphs for kind in card.byte_types]
    fused.append(optimise(graphs[0], accepts, eight_bits=EightBits(attention=True)))
    found = triton_launches(fused, card, precision)
    return (launch for launch in found if byte_type(launch) or launch.kernel.__module__.endswith("eight_bit_attention"))


def byte_type(launch):
    """That of a product's operands."""
    x = getattr(launch.arguments[0], "base", launch.arguments[0])
    return launch.kernel.__name__ == "_matmul" and next((kind for kind in INSTRUCTIONS if x.dtype == DTYPES[kind]), "")


class Allocated(Exception):
    """Ends a compilation as soon as its shared memory is known."""


def shared_bytes(launch, *, finish, early_too):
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
    triton.knobs.runtime.add_stages_inspection_hook = allocate_early if early_too else None
    try:
        launch.compile(None)
    except Allocated:
        return early[0]
    assert launch.binary.asm["cubin"].startswith(b"\x7fELF")
    assert b"__cuda_syscall" not in launch.binary.asm["cubin"], "the driver would keep memory for this call"
    assert launch.binary.metadata.enable_fp_fusion
    if kind := byte_type(launch):  # Triton would widen what a card cannot multiply
        assert re.search(INSTRUCTIONS[kind], launch.binary.asm["ptx"]), "the 8-bit tensor cores are not used"
    if early_too:  # a launcher cannot pass all that a kernel can take, such as tensor descriptors in a tuple
        source = launch.binary.src
        driver.make_launcher(source.constants, source.signature, launch.binary.metadata.tensordesc_meta)
    assert early in ([], [launch.binary.metadata.shared]), "Triton now allocates in another way"  # none if cached
    return launch.binary.metadata.shared


def label(launch, *, epilogues=False):
    """Channel counts and epilogues change neither the method nor the pipeline's buffers."""
    keys = ("BM", "BN", "REST", "MAIN", "CAUSAL", "num_warps", "BY_ROW", "GROUP", "HALVES", *["ACTIVATION"] * epilogues)
    words = [launch.kernel.__name__ + (f":{kind}" if (kind := byte_type(launch)) else "")]
    words += [f"{key}={launch.constants[key]}" for key in keys if key in launch.constants]
    if epilogues and kind:
        words += [field for field, tensor in launch.arguments[4]._asdict().items() if tensor is not None]
    return " ".join(words)


def needs(name, precision, extent, capability, hand, hands):
    triton.runtime.driver.set_active(Driver(capability))
    card = imaginary_card(divmod(capability, 10), cublas=True)
    if extent == "bytes":
        found = byte_products(card, precision)
    else:
        found = launches(card, name, precision, transformers=hands == 1 or capability == 86)
    distinct = {label(launch, epilogues=extent == "bytes"): launch for launch in found}
    for kernel, group in groupby(sorted(distinct), key=lambda shape: shape.split()[0]):
        shapes, everywhere = list(group), kernel.startswith(("_matmul", "_attention"))
        dealt = shapes[hand % len(shapes) if everywhere else (hand + zlib.crc32(kernel.encode())) % hands :: hands]
        for shape in shapes if capability == 86 else dealt:
            if shape in dealt or "BN=" in shape or kernel in TOKEN_KERNELS:
                yield shape, shared_bytes(distinct[shape], finish=shape in dealt, early_too=extent == "dealt")


def main(name, precision, extent, *capabilities):
    warnings.simplefilter("error")
    triton.knobs.compilation.disable_line_info = True
    triton.knobs.nvidia.disable_ptxas_opt = extent == "dealt"
    gc.freeze()  # or each collection walks all of torch
    found = {}
    for at, capability in enumerate(capabilities):
        hand, hands = (at, len(capabilities)) if extent == "dealt" else (0, 1)
        found[capability] = dict(needs(name, precision, extent, int(capability), hand, hands))
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
