"""Quantised transformers at 1024x1024 beside bfloat16: python bench/gpu_quantised.py [MODEL[:FORMAT,...]...]

For each format: the bytes on the card over the file's, a step's time over bfloat16's in interleaved rounds, and one
call's error against diffusers in float32 with the same weights widened exactly. "wide_fp8" is FP8 whose marker forbids
products in 8 bits. "q4_k+32" has a LoRA of that rank on every quantised layer, and is only timed.
"""

import gc
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from gpu_timing import BURST_SECONDS
from gpu_transformers import Steps
from support import drawn_codes
from support import full_size_transformers as full
from support.running import relative_error

from impasto.backends.cuda.backend import CudaBackend
from impasto.tensors.patches import LowRank, PatchedTensor
from impasto.tensors.stored import StoredTensor, Tensors

FORMATS = {
    "flux2-klein-4b": "q4_k,q8_0,nvfp4,wide_fp8,fp8,convrot256,q4_k+32",
    "z-image": "q4_k,fp8,convrot256",
    "flux1": "q4_k",
}
ROUNDS = 3


def bound_steps(name: str, tensors: Tensors) -> Steps:
    """A job's steps in bfloat16, on a back end that shares no weights."""
    return Steps(name, "as-stored", tensors, CudaBackend).bind()


def with_lora(tensors: Tensors, rank: int) -> Tensors:
    def patched(name: str, tensor: StoredTensor) -> StoredTensor:
        shapes = {"up": (tensor.shape[0], rank), "down": (rank, tensor.shape[1])}
        factors = {factor: full.DrawnTensor(f"{name}.{factor}", shape) for factor, shape in shapes.items()}
        return PatchedTensor(tensor, (LowRank(factors, 0.1),))

    return {name: patched(name, tensor) if tensor.encoding else tensor for name, tensor in tensors.items()}


def exact_prediction(name: str, format_name: str | None) -> object:
    module = full.filled(full.empty_transformer(name), torch.float32)
    prediction = full.transformer_call(name).by_diffusers(
        drawn_codes.with_format(module, format_name) if format_name else module
    )
    del module
    release()
    return prediction


def release() -> None:
    drawn_codes.quantise.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def compare(name: str, format_names: list[str]) -> None:
    plain = full.transformer_tensors(name)
    exact = {each: exact_prediction(name, each) for each in (None, *format_names) if "+" not in (each or "")}
    wide = bound_steps(name, plain)
    error = relative_error(wide.prediction(), exact[None])
    sizes = f"{wide.weights_bytes / 2**30:.2f} GiB, arena {wide.activation_bytes / 2**20:.0f} MiB"
    print(f"{name}: {sizes}, error {error:.1e}")
    for format_name in format_names:
        codes, _, rank = format_name.partition("+")
        tensors = drawn_codes.in_format(plain, codes)
        ours = bound_steps(name, with_lora(tensors, int(rank)) if rank else tensors)
        rounds = [(wide.milliseconds(BURST_SECONDS), ours.milliseconds(BURST_SECONDS)) for _ in range(ROUNDS)]
        ratios = sorted(own / other for other, own in rounds)
        print(
            f"  {format_name:11} {ours.weights_bytes / 2**30:5.2f} GiB, "
            f"{ours.weights_bytes / drawn_codes.file_bytes(tensors):.3f}x the file;",
            f"arena {ours.activation_bytes / 2**20:.0f} MiB; {statistics.median(own for _, own in rounds):.1f} ms,",
            f"{statistics.median(ratios):.3f}x bfloat16's ({ratios[0]:.2f}-{ratios[-1]:.2f})",
            "" if rank else f"error {relative_error(ours.prediction(), exact[format_name]):.1e}",
        )
        del ours
        release()


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, median of {ROUNDS} rounds")
    for name, _, chosen in (argument.partition(":") for argument in sys.argv[1:] or FORMATS):
        compare(name, (chosen or FORMATS[name]).split(","))
        release()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["IMPASTO_HOME"] = home
        main()
