"""LoRA block weights. The places in each list are those of the LoRA Block Weight extension."""

import pytest
from support.checkpoints import tiny_file
from support.loras import write_lora

from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.errors import RequestError
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.tensors.patches import PatchedTensor

MODULES = {
    "sd15": [("down", 0, 0), ("down", 2, 1), ("up", 1, 0), ("up", 3, 2)],
    "sdxl": [("down", 1, 0), ("down", 2, 1), ("up", 0, 0), ("up", 1, 2)],
}
OTHERS = ["mid_block.attentions.0.proj_in", "down_blocks.0.downsamplers.0.conv", "conv_in", "time_embedding.linear_1"]


def weights(model, written):
    """The text encoder's, then those of the model's `MODULES` and of the `OTHERS`."""
    modules = [f"{side}_blocks.{level}.attentions.{place}.proj_in" for side, level, place in MODULES[model]]
    names = tuple(f"{module}.weight" for module in (*modules, *OTHERS))
    weight = ARCHITECTURES[model].lora_block_weigher(written, names)
    return [weight("text encoder 1", "any.weight"), *(weight("unet", name) for name in names)]


def counting(length):
    return ",".join(str(place + 1) for place in range(length))


@pytest.mark.parametrize(
    ("model", "written", "want"),
    [
        ("sd15", counting(17), [1, 2, 7, 9, 17, 8, 0, 0, 1]),
        ("sd15", counting(26), [1, 3, 10, 18, 26, 14, 5, 2, 1]),
        ("sdxl", counting(12), [1, 2, 5, 7, 12, 6, 0, 0, 1]),
        ("sdxl", counting(20), [1, 6, 10, 12, 17, 11, 5, 2, 1]),
        ("sd15", "MIDD", [1, 0, 1, 1, 0, 1, 0, 0, 1]),
        ("sd15", "OUTS", [1, 0, 0, 0, 1, 0, 0, 0, 1]),
    ],
)
def test_each_number_goes_to_its_block(model, written, want):
    assert weights(model, written) == want


@pytest.mark.parametrize(
    ("model", "written", "message"),
    [
        ("sdxl", "MIDD", "17 numbers, and this model takes 12 or 20 or 26"),
        ("sd15", counting(12), "takes 17 or 26"),
        ("sd15", "MINE", "one of INS"),
        ("sd15", "R," + counting(16), "cannot be read"),
        ("sd15", "nan," + counting(16), "cannot be read"),
    ],
)
def test_weights_that_do_not_fit_are_refused(model, written, message):
    with pytest.raises(RequestError, match=message):
        weights(model, written)


def test_the_weights_multiply_the_strength(tmp_path):
    model = open_checkpoint(tiny_file("sd15"))
    path = write_lora(tmp_path / "m.safetensors", model.architecture)

    def scales(*given):
        networks = apply_loras(model, [LoraUse(path, *given)])[0].tensors.values()
        patched = (pair for tensors in networks for pair in tensors.items() if isinstance(pair[1], PatchedTensor))
        return {name: tensor.patches[0].scale for name, tensor in patched}

    middle = {name: scale for name, scale in scales(0, 0.25).items() if name.startswith("mid_block")}
    assert middle and scales(1, 0.5, ",".join(["0"] * 13 + ["0.5"] + ["0"] * 12)) == middle
