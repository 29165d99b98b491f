"""T5, Qwen and FLUX.1's CLIP beside transformers, called as the diffusers pipelines call them."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import diffusers
import gguf
import numpy as np
import pytest
import torch
from support.checkpoints import scratch, write_tensors
from support.oracles import clip_tokenizer, seeded_network
from support.running import LIMITS, relative_error
from support.text_encoders import encoded, qwen_tokenizer, seeded_qwen, seeded_t5

from impasto.errors import ModelError
from impasto.families.common.clip import ClipPooler, checked_lone_clip
from impasto.families.common.folders import folder_tensors
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.qwen import QwenEncoder, checked_qwen, qwen_config, qwen_names
from impasto.families.common.t5 import T5Encoder, checked_t5, t5_config, t5_names
from impasto.families.common.text_encoders import find_text_encoders
from impasto.models.t5 import T5_XXL, position_bias
from impasto.pipeline.devices import open_backend
from impasto.tensors.files.readers import open_file

PROMPT = 'a (red:1.2) fox, {"colour": "#ff8800"}\n猫 in  snow'
KLEIN_STATES = (1, 3, 2)


@cache
def saved(kind):
    """A seeded model, its config as read from its folder, and its tensors."""
    is_t5 = kind in ("gated-gelu", "relu")
    model, folder = seeded_t5(kind) if is_t5 else seeded_qwen(kind), Path(scratch().name) / f"encoder-{kind}"
    model.save_pretrained(folder)
    read, names = (t5_config, t5_names) if is_t5 else (qwen_config, qwen_names)
    return model, read(JsonConfig(folder / "config.json")), names(folder_tensors(folder))


@cache
def z_image(kind="Qwen3", text=PROMPT):
    model, config, tensors = saved(kind)
    encoder, pipeline = QwenEncoder(config, (3,)), SimpleNamespace(tokenizer=qwen_tokenizer(), text_encoder=model)
    (want,) = diffusers.ZImagePipeline._encode_prompt(pipeline, text, "cpu")
    return encoder, checked_qwen(config, tensors, (3,)).tensors, encoder.tokenize(text, thinking=True), want


@cache
def klein(states=KLEIN_STATES):
    model, config, tensors = saved("Qwen3")
    encoder, embed = QwenEncoder(config, states, padded=True), diffusers.Flux2KleinPipeline._get_qwen3_prompt_embeds
    (want,) = embed(model, qwen_tokenizer(), PROMPT, hidden_states_layers=states)
    return encoder, checked_qwen(config, tensors, states).tensors, encoder.tokenize(PROMPT, thinking=False), want


@cache
def flux(kind="gated-gelu"):
    model, config, tensors = saved(kind)
    encoder = T5Encoder(config, 256)
    prompt = encoder.tokenize(PROMPT)
    want = model(torch.tensor([prompt.pieces["t5"][0].padded(256)])).last_hidden_state[0]
    return encoder, checked_t5(config, tensors).tensors, prompt, want


def error(backend, precision, encoder, tensors, prompt, want):
    return relative_error(encoded(backend, encoder, tensors, prompt, precision).hidden, want)


@pytest.fixture(scope="module")
def reference():
    yield (backend := open_backend("reference"))
    backend.close()


@pytest.mark.parametrize("case", [z_image, klein, flux])
def test_encoders_on_each_device(check, case):
    check(SimpleNamespace(error=lambda backend, precision: error(backend, precision, *case())))


@pytest.mark.parametrize(
    "case",
    [partial(z_image, "Qwen2"), partial(z_image, text="fox " * 600), partial(klein, (4,)), partial(flux, "relu")],
    ids=["biases", "cut short", "final norm", "relu"],
)
def test_other_designs_and_prompts(reference, case):
    assert error(reference, "f32", *case()) < LIMITS["f32"]


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        (z_image, "layers.2.mlp.gate_proj", "layers.2.mlp.up_proj"),
        (klein, "layers.2.self_attn.q_norm", "layers.2.self_attn.k_norm"),
        (flux, "encoder.block.1.layer.1.DenseReluDense.wi_0", "encoder.block.1.layer.1.DenseReluDense.wi_1"),
    ],
)
def test_a_miswired_block_fails(reference, case, first, second):
    encoder, tensors, *rest = case()
    swapped = {f"{first}.weight": tensors[f"{second}.weight"], f"{second}.weight": tensors[f"{first}.weight"]}
    assert error(reference, "f32", encoder, tensors | swapped, *rest) > 50 * LIMITS["f32"]


def test_only_the_layers_that_are_used_are_kept_and_few_lengths_are_planned():
    encoder, tensors, _, _ = z_image()
    planned = {weight.names[0] for weight in encoder.graph(64).weights}
    assert tensors.keys() - planned == {"embed_tokens.weight"}
    assert {name.split(".")[1] for name in planned} == {"0", "1", "2"}
    assert {encoder.length(rows) for rows in range(1, 513)} == {64, 128, 256, 512}


def test_t5s_buckets_at_every_distance():
    attention = saved("relu")[0].encoder.block[0].layer[0].SelfAttention
    table = attention.relative_attention_bias.weight.numpy()
    assert np.array_equal(position_bias(T5_XXL, table, 300), attention.compute_bias(300, 300))


def test_a_token_table_that_is_too_short_is_named():
    encoder, tensors, prompt, _ = z_image()
    short = {"embed_tokens.weight": tensors["embed_tokens.weight"].rows(0, 1000)}
    with pytest.raises(ModelError, match="knows 1,000 tokens"):
        encoder.inputs(short, prompt.pieces["qwen"][0], 64)


@pytest.mark.parametrize(("case", "kind"), [(z_image, "Qwen3"), (flux, "gated-gelu"), (partial(flux, "relu"), "relu")])
def test_llama_cpps_names_and_settings(tmp_path, case, kind):
    model, config, _ = saved(kind)
    architecture = gguf.MODEL_ARCH.QWEN3 if kind == "Qwen3" else gguf.MODEL_ARCH.T5ENCODER
    names = gguf.get_tensor_name_map(architecture, config.layers)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_layer_norm_rms_eps(1e-5)
    for key, tensor in model.state_dict().items():
        if key != "encoder.embed_tokens.weight":
            writer.add_tensor(names.get_name("model." * (kind == "Qwen3") + key, [".weight"]), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (found,) = find_text_encoders(open_file(tmp_path / "m.gguf").tensors)
    assert found.config == replace(config, eps=1e-5)
    assert all(np.array_equal(found.tensors[name].read(), tensor.read()) for name, tensor in case()[1].items())


@pytest.mark.parametrize("text", [PROMPT, "fox " * 100])
def test_clip_pooled_as_flux_takes_it(reference, tmp_path, text):
    model = seeded_network("sd15", "text_encoder")
    (found,) = find_text_encoders(open_file(write_tensors(tmp_path / "m.safetensors", model.state_dict())).tensors)
    encoder, tensors = ClipPooler(found.config), checked_lone_clip(found.config, found.tensors).tensors
    ids = clip_tokenizer()(text, padding="max_length", truncation=True, return_tensors="pt").input_ids
    got = encoded(reference, encoder, tensors, encoder.tokenize(text)).pooled
    assert relative_error(got, model(ids).pooler_output[0]) < LIMITS["f32"]
