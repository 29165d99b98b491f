from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.loras import write_lora

from impasto.checkpoints.loading import open_checkpoint
from impasto.tensors.files.readers import open_file


def test_a_converted_model_draws_the_same_picture(impasto):
    report = impasto.json("convert", "-o", "demo.gguf", "--type", "Q8_0")
    written = Path("demo.gguf").absolute()
    assert (report["path"], report["type"], report["bytes"]) == (str(written), "q8_0", written.stat().st_size)
    job = ("generate", "a red circle", "-W", 64, "-H", 64, "--steps", 2, "-s", 1, "-t", 1)
    paths = [impasto.json(*job, *model)["images"][0] for model in ((), ("-m", "demo.gguf"))]
    original, converted = (np.asarray(Image.open(path), float) for path in paths)
    assert original.std() > 10 and np.abs(original - converted).mean() < 1


def test_loras_and_their_weights(impasto):
    write_lora("my loras/ink 1.5.safetensors", open_checkpoint(None).architecture, text=False)
    loras = [f"--lora=my loras/ink 1.5.safetensors{weights}" for weights in ("", ":0.5", ":1:-2", ":unet=3")]
    assert impasto("convert", "-o", "a.safetensors", *loras).out.startswith("a.safetensors (12.")
    merged = open_file(Path("a.safetensors")).metadata["impasto.merged"]
    assert merged == " ".join(f"<lora:ink 1.5:{weights}>" for weights in ("1:1", "0.5:0.5", "1:-2", "1:3"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("-o", "a.ckpt"), ".safetensors or .gguf"),
        (("-o", "a.safetensors", "--type", "q4_0"), "Name the output a.gguf"),
        (("-o", "a.gguf", "--type", "q3_k"), "Choose from: auto, f16, bf16, q8_0"),
        (("-o", "old.gguf"), "--force"),
        (("-o", "old.gguf/a.gguf"), "Cannot write"),
        (("-o", "a.gguf", "--lora", "gone.safetensors:0.5"), "Cannot read the LoRA gone.safetensors"),
        (("-o", "a.gguf", "--lora", "ink.safetensors:half"), "'half' is not a number"),
        (("a", "-m", "b", "-o", "a.gguf"), "Two models"),
    ],
)
def test_refusals(impasto, words, message):
    Path("old.gguf").write_text("old")
    assert message in impasto.refused("convert", *words)
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
