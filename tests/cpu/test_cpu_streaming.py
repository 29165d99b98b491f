"""Quantised weights and int8 arithmetic while weights stream from their file."""

import json
import re
from typing import get_args

import gguf
import numpy as np
import pytest
import torch
from support.internals import setup_of
from support.kept_formats import INPUTS, stored_matrix
from support.pipelines import PROMPT, Watch, load
from support.running import relative_error, run_graph
from support.transformers import own_names, part_files, save, seeded_transformer

from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.cpu.extension import choose_isa
from impasto.graph.builder import Builder
from impasto.graph.weight import QuantisedFormat
from impasto.pipeline.request import Request
from impasto.reports.dry_run import dry_run
from impasto.reports.memory import report_memory
from impasto.tensors.seeded import SeededBlocks

JOB = {"width": 32, "height": 32, "steps": 2, "cfg_scale": 1, "seed": 7}
WIDTH = 256  # one block of a K-quant
needs_int8 = pytest.mark.skipif(not choose_isa().has_int8, reason="this CPU cannot multiply bytes")
in_both_precisions = pytest.mark.parametrize("precision", ["f32", pytest.param("int8", marks=needs_int8)])


@in_both_precisions
@pytest.mark.parametrize("name", get_args(QuantisedFormat))
def test_a_streamed_format_gives_the_bits_of_a_resident_one(name, precision, tmp_path):
    """The last layer takes over the first one's slot, and has padding where that had weights."""
    matrix, values, _ = stored_matrix(tmp_path, name)
    parts = {"a": (0, 96), "b": (32, 96), "c": (3, 38)}
    tensors = {f"{layer}.weight": matrix.rows(*rows) for layer, rows in parts.items()}
    inputs = {layer: np.random.default_rng(rows).standard_normal((1, 9, INPUTS)) for layer, rows in parts.items()}
    g = Builder()
    outputs = {
        f"{layer}'s": g.linear(layer, g.input(layer, 1, 9, INPUTS), end - first, bias=False)
        for layer, (first, end) in parts.items()
    }
    given = CpuBackend(2), g.graph(**outputs), tensors, inputs, precision
    resident, streamed = run_graph(*given), run_graph(*given, streamed=lambda op: True)
    for layer, (first, end) in parts.items():
        np.testing.assert_array_equal(got := streamed[f"{layer}'s"], resident[f"{layer}'s"])
        assert relative_error(got, inputs[layer] @ values[first:end].T) < (1e-6 if precision == "f32" else 0.012)


def write_k_quants(state, layers, path):
    writer = gguf.GGUFWriter(path.with_suffix(".gguf"), "flux")
    for key, tensor in state.items():
        if key in layers:
            name = "q6_k" if "linear2" in key else "q4_k"
            blocks = SeededBlocks(key, tuple(tensor.shape), name).read_blocks().reshape(len(tensor), -1)
            writer.add_tensor(key, blocks, raw_dtype=gguf.GGMLQuantizationType[name.upper()])
        else:
            writer.add_tensor(key, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_convrot(state, layers, path):
    marker = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": WIDTH}).encode()
    stored = dict(state)
    for key in layers:
        scale = state[key].abs().amax(1, keepdim=True) / 127
        stored[key], stored[f"{key}_scale"] = (state[key] / scale).round().to(torch.int8), scale
        stored[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
    save(stored, path.with_suffix(".safetensors"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A ComfyUI folder with a klein that is wide enough for K-quants and int8, in two formats."""
    folder = tmp_path_factory.mktemp("models")
    for place, tensors in part_files("flux2").items():
        save(tensors, folder / f"{place}.safetensors")
    state = own_names("flux2", seeded_transformer("flux2", num_attention_heads=WIDTH // 32).state_dict())
    layers = [key for key, tensor in state.items() if tensor.ndim == 2 and tensor.shape[1] % WIDTH == 0]
    write_k_quants(state, layers, folder / "diffusion_models" / "k-quants")
    write_convrot(state, layers, folder / "diffusion_models" / "convrot")
    return folder


@needs_int8
@pytest.mark.parametrize("name", ["k-quants", "convrot"])
def test_an_int8_job_streams_under_a_cap_and_keeps_its_pixels(models, name):
    with load(name, "cpu", models=models, precision="int8") as pipe:
        want = np.asarray(pipe.generate(PROMPT, **JOB).images[0])
        job = dry_run(setup_of(pipe), Request(prompt=PROMPT, **JOB))
        report = report_memory(job)
    cap = report.usage.total_bytes - report.usage.weights_bytes + report.networks["unet"].weights_bytes * 3 // 4
    with load(name, "cpu", models=models, precision="int8", max_memory=cap) as pipe:
        watch = Watch(pipe)
        result = pipe.generate(PROMPT, **JOB)
    assert any(re.search(r"read from the file .*transformer \d+%", note) for note in result.notes)
    assert watch.peak_bytes + watch.backend.fixed_scratch_bytes + watch.backend.reserve_bytes <= cap
    assert want.std() > 1
    np.testing.assert_array_equal(np.asarray(result.images[0]), want)
