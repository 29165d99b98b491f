"""Compiles the Triton kernels of real networks for a card that need not be there, and prints their shared memory.

    python -m support.compile_kernels 86 sd15 f16

It is a program of its own because Triton chooses between compiling and interpreting once per process.
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget

from impasto.backends.cuda import catalogue
from impasto.backends.cuda.portable.common import TritonLaunch
from impasto.backends.cuda.timing import empty_site
from impasto.graph.passes import optimise
from impasto.graph.signature import signature
from impasto.models.clip import clip
from impasto.models.config import ARCHITECTURES
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder
from support.cards import imaginary_card


class Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launches(card, name, precision):
    architecture = ARCHITECTURES[name]
    graphs = [unet(architecture.unet, 1, side, side, 77, paired=True) for side in (64, 33)]
    graphs += [vae_decoder(architecture.vae, 1, 64, 64), clip(architecture.text_encoders[-1], 2, 2, normed=True)]
    fused = (optimise(graph, lambda op: catalogue.accepts(op, precision, card)) for graph in graphs)
    for op in {signature(op): op for graph in fused for op in graph.ops}.values():
        for kernel in catalogue.candidates(op, precision, card):
            site = empty_site(op, precision, card, kernel.scratch_bytes)
            yield from (launch for launch in kernel.launches(site) if isinstance(launch, TritonLaunch))


def main(capability, name, precision):
    triton.runtime.driver.set_active(Driver(int(capability)))
    card = imaginary_card(divmod(int(capability), 10), cublas=True)
    # One of each kernel and block shape. Channel counts and epilogues change neither the method nor the buffers.
    keys = ("BM", "BN", "MAIN", "REST", "CAUSAL", "num_warps", "BY_ROW")
    distinct = {
        " ".join(
            [launch.kernel.__name__, *(f"{k}={launch.constants[k]}" for k in keys if k in launch.constants)]
        ): launch
        for launch in launches(card, name, precision)
    }
    for launch in distinct.values():
        launch.compile(None)
    print(json.dumps({label: launch.binary.metadata.shared for label, launch in distinct.items()}))
    return distinct


if __name__ == "__main__":
    main(*sys.argv[1:])
