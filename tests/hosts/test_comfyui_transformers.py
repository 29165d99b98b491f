"""The node with a transformer, in an imitation of ComfyUI whose modules hold the weights and compute with diffusers."""

from dataclasses import dataclass
from types import SimpleNamespace

import gguf
import pytest
import torch
from support import internals, ldm, transformers
from support.comfyui import Chain, Patcher

from impasto.engines.store import EngineStore
from impasto.pipeline.devices import DeviceOptions

STACK = "single_blocks.0.linear1"


class Holder(torch.nn.Module):
    __module__ = "comfy.ldm"

    def __init__(self, name):
        super().__init__()
        self.calls = 0
        if name:
            state = transformers.own_names(name, transformers.seeded_transformer(name).state_dict())
            for key, tensor in state.items():
                self.put(key, tensor)

    def put(self, key, tensor):
        layer, (*path, last) = self, key.split(".")
        for part in path:
            if part not in layer._modules:
                layer.add_module(part, Holder(None))
            layer = layer._modules[part]
        vars(layer)["_parameters"][last] = tensor  # a Parameter would be a new object, without its attributes

    def forward(self, x, *given, **more):
        self.calls += 1
        return x


class Flux(Holder):
    patch_size, default_ref_method = 1, "index"

    def _forward(
        self, x, timestep, context, y=None, guidance=None, ref_latents=None, control=None, transformer_options=None
    ):
        """Only its signature is used."""

    _forward.__module__ = "comfy.ldm"


class NextDiT(Holder):
    def forward(self, x, timesteps, context, **more):
        return super().forward(x)


def sample(comfy, patcher, *given, **more):
    def prepare(model, noise_shape, conds):
        comfy.load_models_gpu([model])
        return model.model, conds, []

    with torch.inference_mode():
        module = Chain(prepare, None, patcher.listening("prepare")).execute(patcher, (), {})[0].diffusion_model
        if hasattr(module, "_forward"):
            return Chain(module.forward, module, patcher.listening("unet")).execute(*given, **more)
        return Chain(lambda: module(*given, **more), patcher.model, patcher.listening("apply")).execute()


def patcher_of(module):
    return Patcher(torch.nn.ModuleDict({"diffusion_model": module}))


LATENT, CONTEXT, TIME = ldm.noise(2, 32, 4, 6), ldm.noise(2, 5, 96), torch.tensor([0.7, 0.7])
PACKED = torch.nn.functional.pixel_unshuffle(LATENT, 2)


@torch.no_grad()
def klein(stack):
    """diffusers' output, with these values for STACK."""
    oracle = transformers.seeded_transformer("flux2")
    oracle.single_transformer_blocks[0].attn.to_qkv_mlp_proj.weight.copy_(stack)
    tokens = oracle(**transformers.diffusers_inputs("flux2", LATENT, CONTEXT, None, 700.0)).sample
    return tokens.mT.reshape(PACKED.shape)


class Blocks(torch.Tensor):
    """As ComfyUI-GGUF's tensors, whose module has `dequantize_tensor`."""

    tensor_type = gguf.GGMLQuantizationType.Q4_0
    shape = property(lambda self: torch.Size([self.size(0), self.size(1) // 18 * 32]))


def dequantize_tensor(tensor, dtype):
    return torch.from_numpy(gguf.dequantize(tensor.as_subclass(torch.Tensor).numpy(), tensor.tensor_type))


class Int8(torch.Tensor):
    """As ComfyUI's own quantised tensors."""

    layout_cls = type("TensorWiseINT8Layout", (), {})

    def dequantize(self):
        return self.as_subclass(torch.Tensor) * self.params.scale


def as_floats(weight):
    return {"weight": weight}, weight


def as_gguf(weight):
    blocks = torch.from_numpy(gguf.quantize(weight.numpy(), Blocks.tensor_type)).as_subclass(Blocks)
    return {"weight": blocks}, dequantize_tensor(blocks, None)


def as_int8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    codes = (weight / scale).round().to(torch.int8).as_subclass(Int8)
    codes.params = SimpleNamespace(scale=scale)
    return {"weight": codes}, codes.dequantize()


def as_scaled_fp8(weight):
    codes, scale = (weight * 64).to(torch.float8_e4m3fn), torch.tensor(1 / 64)
    return {"weight": codes, "scale_weight": scale, "input_scale": torch.tensor(1.0)}, codes.float() * scale


@pytest.mark.parametrize("store", [as_floats, as_gguf, as_int8, as_scaled_fp8])
def test_a_stack_in_each_format_with_and_without_a_lora(comfy, store):
    module = Flux("flux2")
    stored, values = store(module.get_submodule(STACK).weight)
    for name, tensor in stored.items():
        module.put(f"{STACK}.{name}", tensor)
    patcher, change = comfy.node(patcher_of(module)), ldm.noise(*values.shape) * 0.1
    assert ldm.error(plain := sample(comfy, patcher, PACKED, TIME, CONTEXT), klein(values)) < 1e-4
    held = internals.comfyui_adapter(module).held_bytes
    in_float32 = 4 * sum(weight.numel() for weight in Flux("flux2").parameters())
    saved = values.nbytes - stored["weight"].as_subclass(torch.Tensor).nbytes  # so ComfyUI makes room only for codes
    assert comfy.loaded[0].model.size == pytest.approx(in_float32 - saved, abs=4 * len(values))
    patcher.patches, patcher.patches_uuid = {f"diffusion_model.{STACK}.weight": [(0.5, change)]}, object()
    assert ldm.error(got := sample(comfy, patcher, PACKED, TIME, CONTEXT), klein(values + 0.5 * change)) < 1e-4
    assert ldm.error(got, plain) > 1e-2
    assert (held < internals.comfyui_adapter(module).held_bytes) == (store in (as_gguf, as_int8))  # they were kept
    assert not any(list(entry.model.model.parameters()) for entry in comfy.loaded)


@pytest.mark.full
@pytest.mark.parametrize("store", [as_gguf, as_int8, as_scaled_fp8])
def test_the_cuda_back_end_packs_each_format_and_runs_on_torchs_kernels(comfy, monkeypatch, store):
    from support.cards import InterpretedBackend, torch_ops

    monkeypatch.setattr(torch_ops, "functional", torch_ops.functional)  # the imitation replaces it
    monkeypatch.setattr(DeviceOptions, "open", lambda options: InterpretedBackend(triton=False))
    module = Flux("flux2")
    stored, values = store(module.get_submodule(STACK).weight)
    for name, tensor in stored.items():
        module.put(f"{STACK}.{name}", tensor)
    patcher, change = comfy.node(patcher_of(module)), ldm.noise(*values.shape) * 0.1
    for strength in (0, 0.5):
        patcher.patches = {f"diffusion_model.{STACK}.weight": [(strength, change)] * bool(strength)}
        patcher.patches_uuid = strength
        assert ldm.error(sample(comfy, patcher, PACKED, TIME, CONTEXT), klein(values + strength * change)) < 1e-4
    assert module.calls == 0


@torch.no_grad()
def test_an_odd_latent_in_a_module_that_has_no_wrappers(comfy):
    module, latent, context = NextDiT("z-image"), ldm.noise(2, 16, 3, 5), ldm.noise(2, 7, 48)
    got = sample(comfy, comfy.node(patcher_of(module)), latent, TIME, context=context, num_tokens=7)
    filled = latent[:, :, [0, 1, 2, 0]][..., [0, 1, 2, 3, 4, 0]]
    output = transformers.seeded_transformer("z-image")(
        **transformers.diffusers_inputs("z-image", filled, context, None, 700.0)
    )
    assert ldm.error(got, transformers.velocity("z-image", output.sample, 4, 6).movedim(-1, 1)[..., :3, :5]) < 1e-4
    assert "forward" not in vars(module)


@dataclass
class Case:
    reason: str
    given: dict
    alter: object = lambda module: None


@pytest.mark.parametrize(
    "case",
    [
        Case("it was given control", {"control": {"input": [None]}}),
        Case("the model is patched (rope_options)", {"transformer_options": {"rope_options": {"scale_x": 2}}}),
        Case(
            "reference pictures are placed by the method 'uxo'", {"ref_latents": [PACKED], "ref_latents_method": "uxo"}
        ),
        Case("another node has replaced its forward_orig", {}, lambda module: setattr(module, "forward_orig", klein)),
        Case("the model has extra.weight", {}, lambda module: module.put("extra.weight", torch.ones(1))),
        Case("its weights are quantised in an unknown way", {}, lambda m: m.put("img_in.weight", torch.ones(1).char())),
    ],
)
def test_what_cannot_be_applied_goes_back_with_the_reason(comfy, caplog, case):
    case.alter(module := Flux("flux2"))
    sample(comfy, patcher := comfy.node(patcher_of(module)), PACKED, TIME, CONTEXT, **case.given)
    assert f"own transformer runs this job, because {case.reason}" in caplog.text
    assert (module.calls, comfy.loaded[-1].model) == (1, patcher)


@pytest.mark.full
def test_the_build_node_makes_an_engine_that_a_transformers_job_names(comfy, caplog):
    patcher = patcher_of(Flux("flux2"))
    comfy.nodes["ImpastoBuild"]().run(patcher, "none", "name=tiny,width=48,height=32")
    sample(comfy, comfy.node(patcher), PACKED[:1], TIME[:1], CONTEXT[:1])
    assert [engine.name for engine in EngineStore().scan()[0]] == ["tiny"]
    assert "engine tiny" in caplog.text
