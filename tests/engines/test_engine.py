from dataclasses import dataclass, replace

from impasto.engines.tuned_kernels import KernelChoices
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.signature import Signature
from impasto.models.config import Level, UNetConfig

TINY = UNetConfig((Level(32, 2, (1,), (1, 1)), Level(64, 4, (0,), (0, 0))), (1, 0), 32, 128)


def architecture_key(unet):
    return replace(ARCHITECTURES["sd15"], unet=unet).key


def test_known_architectures_keep_their_names():
    assert [architecture_key(ARCHITECTURES[name].unet) for name in ("sd15", "sd21", "sdxl")] == ["sd15", "sd21", "sdxl"]


def test_other_architectures_are_told_apart():
    sd15 = ARCHITECTURES["sd15"].unet
    configs = [sd15, replace(sd15, in_channels=9), replace(sd15, middle=()), TINY, replace(TINY, groups=8)]
    assert len(set(map(architecture_key, configs))) == len(configs)


def test_a_new_field_with_a_default_keeps_the_key():
    @dataclass(frozen=True)
    class Later(UNetConfig):
        window: int = 0

    assert architecture_key(Later(**vars(TINY))) == architecture_key(TINY) == "unet-2f18dc6cb0"
    assert architecture_key(Later(**vars(TINY), window=8)) != architecture_key(TINY)


def test_a_choice_is_trusted_only_near_its_size():
    choices = KernelChoices({Signature("conv", (2, 64, 64)): "square", Signature("conv", (2, 32, 128)): "wide"})
    sizes = [(2, 64, 64), (2, 72, 72), (2, 40, 112), (2, 60, 56), (2, 80, 80), (1, 64, 64), (2, 4096)]
    found = [choices.lookup(Signature("conv", size)) for size in sizes]
    assert found == ["square", "square", "wide", "square", None, None, None]
    assert choices.lookup(Signature("linear", (2, 64, 64))) is None
