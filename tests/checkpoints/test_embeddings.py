import copy
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.caps import capped
from support.checkpoints import read_layout, tiny_folder, tiny_pipeline
from support.formats import mutations
from support.loras import embedding_vectors, lora_tensors, write_arrays, write_embedding
from support.pipelines import recast
from support.roles import encoders_of

from impasto.checkpoints.embeddings import find_embeddings
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.errors import ModelError, RequestError
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.models.clip import TOKEN_TABLE
from impasto.text.prompts import parse_prompt

SD15, SDXL = ARCHITECTURES["sd15"], ARCHITECTURES["sdxl"]


def save_as_a1111(path, vectors, container=dict):
    parameters = container({"*": torch.nn.Parameter(torch.from_numpy(vectors).float())})
    record = {"name": "other", "step": 500, "sd_checkpoint": None, "sd_checkpoint_name": "v1-5"}
    torch.save({"string_to_token": {"*": torch.tensor(265)}, "string_to_param": parameters, **record}, path)
    return path


@pytest.mark.parametrize("layout", ["sd15-pt", "sd15-safetensors", "diffusers", "sdxl"])
def test_real_layouts(tmp_path, layout):
    draw = np.random.default_rng(0)
    listing = read_layout(f"embedding-{layout}")
    arrays = {key: draw.normal(size=shape).astype(np.float16) for key, (_, shape) in listing.items()}
    if layout == "sd15-pt":
        save_as_a1111(tmp_path / "ink.pt", *arrays.values())
    elif layout == "diffusers":
        (tmp_path / "ink").mkdir()
        torch.save({key: torch.from_numpy(a) for key, a in arrays.items()}, tmp_path / "ink" / "learned_embeds.bin")
    else:
        write_arrays(tmp_path / "ink.safetensors", arrays)
    [found] = find_embeddings(["a cat", "(INK:1.2)"], [tmp_path], SDXL if layout == "sdxl" else SD15)
    want = sorted(map(np.atleast_2d, arrays.values()), key=lambda array: array.shape[1])
    assert all(np.array_equal(a, b) for a, b in zip(found.vectors, want, strict=True))


def test_an_old_a1111_file(tmp_path):
    [vectors] = embedding_vectors(SD15)
    save_as_a1111(tmp_path / "ink.pt", vectors, torch.nn.ParameterDict)
    assert np.array_equal(find_embeddings(["ink"], [tmp_path], SD15)[0].vectors[0], vectors)


def test_the_token_rows_equal_diffusers(tmp_path):
    shared, model = tiny_pipeline("sd15"), open_checkpoint(tiny_folder("sd15"))
    own = {part: copy.deepcopy(getattr(shared, part)) for part in ("text_encoder", "tokenizer")}
    oracle, prompt = recast(shared, type(shared), **own), "a fox in inkwash7 style, inkwash7"
    path = save_as_a1111(tmp_path / "inkwash7.pt", *embedding_vectors(model.architecture, 3))
    oracle.load_textual_inversion(str(path), token="inkwash7")
    ids = oracle.tokenizer(oracle.maybe_convert_prompt(prompt, oracle.tokenizer), padding="max_length").input_ids
    want = oracle.text_encoder.get_input_embeddings().weight[ids].detach().numpy()

    [chunk] = parse_prompt(prompt, find_embeddings([prompt], [tmp_path], model.architecture))
    rows = encoders_of(model)[0][TOKEN_TABLE].read_rows(np.array(chunk.ids(49407)))
    assert not np.array_equal(rows, want)
    chunk.insert_embeddings(rows, 0)
    assert np.array_equal(rows, want)


def test_one_that_comes_bundled_in_a_lora_yields_to_a_file(tmp_path):
    model = open_checkpoint(None)
    [bundled], [own] = (embedding_vectors(model.architecture, seed=seed) for seed in (1, 0))
    tensors = {f"bundle_emb.{name}.string_to_param.*": bundled for name in ("Ink1.5", "oil")}
    lora = write_arrays(tmp_path / "lora.safetensors", lora_tensors(model.architecture) | tensors)
    write_embedding(tmp_path / "embeddings" / "oil.safetensors", model.architecture)
    ink, oil = find_embeddings(["ink1.5, oil"], [tmp_path / "embeddings"], model.architecture, [lora])
    assert np.array_equal(ink.vectors[0], bundled) and np.array_equal(oil.vectors[0], own)
    assert apply_loras(model, [LoraUse(lora)])[1] == []


def test_the_refiner_takes_the_second_half(tmp_path):
    write_embedding(tmp_path / "ink.safetensors", SDXL)
    [found] = find_embeddings(["ink"], [tmp_path], replace(SDXL, text_encoders=SDXL.text_encoders[1:]))
    assert np.array_equal(found.vectors, embedding_vectors(SDXL)[1:])


def test_one_for_another_family_is_refused_only_if_named_and_its_twin_is_preferred(tmp_path):
    write_embedding(tmp_path / "xl" / "ink-xl.safetensors", SDXL)
    write_embedding(tmp_path / "xl" / "ink.safetensors", SDXL)
    write_embedding(tmp_path / "ink.safetensors", SD15)
    assert find_embeddings(["pink-xl <lora:ink:1>"], [tmp_path], SD15) == []
    with pytest.raises(ModelError, match=r"ink-xl\.safetensors is an embedding for SDXL, and the model is SD 1\."):
        find_embeddings(["ink-xl"], [tmp_path], SD15)
    assert [len(find_embeddings(["ink"], [tmp_path], model)[0].vectors) for model in (SD15, SDXL)] == [1, 2]


@pytest.mark.parametrize("name", ["Ink1.5", "ink1.5.safetensors", "styles/ink1.5", r"styles\Ink1.5.safetensors"])
def test_comfyuis_spellings(tmp_path, name):
    def chunks(prompt):
        return parse_prompt(prompt, find_embeddings([prompt], [tmp_path], SD15))

    write_embedding(tmp_path / "styles" / "ink1.5.safetensors", SD15)
    for frame in ("a {}, b", "({}:1.2)", "a [{}] of {}."):
        assert chunks(frame.replace("{}", f"embedding:{name}")) == chunks(frame.replace("{}", "ink1.5"))
    with pytest.raises(RequestError, match="no file for embedding:other/ink1"):
        chunks("embedding:other/ink1.5")
    assert chunks("(word embedding:1.2) embedding: x") == chunks("(word embedding :1.2) embedding : x")


def test_prompts_compare_equal_until_the_file_changes(tmp_path):
    def chunks():
        return parse_prompt("ink", find_embeddings(["ink"], [tmp_path], SD15))

    write_embedding(tmp_path / "ink.safetensors", SD15)
    first = chunks()
    assert first == chunks()
    os.utime(write_embedding(tmp_path / "ink.safetensors", SD15, seed=1), ns=(0, 0))
    assert first != chunks()


@pytest.mark.parametrize(
    ("shapes", "fill", "message"),
    [
        ({"emb_params": (76, 768)}, 0, "holds 76 vectors"),
        ({"emb_params": (0, 768)}, 0, "cannot be used as an embedding"),
        ({"emb_params": (1, 768)}, np.nan, "NaN"),
        ({"clip_l": (1, 768), "clip_g": (2, 1280)}, 0, "different numbers"),
        ({"a.lora_up.weight": (4, 768), "a.lora_down.weight": (4, 768)}, 0, "is a LoRA"),
    ],
)
def test_unusable_files_are_refused(tmp_path, shapes, fill, message):
    write_arrays(tmp_path / "ink.safetensors", {key: np.full(shape, fill, np.float32) for key, shape in shapes.items()})
    with pytest.raises(ModelError, match=message):
        find_embeddings(["ink"], [tmp_path], SDXL if "clip_g" in shapes else SD15)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [60, pytest.param(5000, marks=pytest.mark.full)])
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_mutations(tmp_path, suffix, count):
    path, small = tmp_path / f"ink{suffix}", replace(SD15, text_encoders=(replace(SD15.text_encoders[0], width=16),))
    save_as_a1111(path, *embedding_vectors(small)) if suffix == ".pt" else write_embedding(path, small)
    outcomes = set()
    with capped(enumerate(mutations(path.read_bytes(), count))) as cases:
        for number, data in cases:
            path.write_bytes(data)
            os.utime(path, (number, number))
            try:
                found, refusals = find_embeddings(["ink"], [tmp_path], small), []
            except ModelError as error:
                found, refusals = [], [str(error)]
            assert len(found) + len(refusals) == 1 and all(path.name in text and len(text) < 500 for text in refusals)
            assert all(np.isfinite(e.vectors[0]).all() and e.vectors[0].shape[1] == 16 for e in found)
            outcomes.add(bool(found))
    assert outcomes == {True, False}
