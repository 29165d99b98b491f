"""The conditioners are made of existing ops, so every back end runs them, and a card needs no slow kernel for them."""

from dataclasses import replace

import pytest
from support.adapters import image_encoder_file, ip_adapter_file, t2i_adapter_file, union_file
from support.cards import imaginary_card
from support.checkpoints import tiny_file
from support.pipelines import assert_same_picture, blots, draw, load

from impasto import Control, IPAdapter
from impasto.backends.cuda.backend import CudaBackend
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.models.ip_adapter import cross_attentions
from impasto.pipeline.conditioning.freeu import FreeUWiring
from impasto.pipeline.conditioning.ip_adapter import IPAdapterWiring
from impasto.pipeline.conditioning.perturbed import PerturbedWiring
from impasto.pipeline.stages import DenoiserCall, DenoiserStage
from impasto.runtime.planner import Planner

pytestmark = pytest.mark.full


def everything(pipe):
    picture = blots(40, 24)
    return draw(
        pipe,
        **{"width": 40, "height": 24, "steps": 2, "pag_scale": 2, "freeu": (1.3, 1.4, 0.6, 0.2), "cfg_rescale": 0.5},
        **{"seamless": True, "step_cache": 1, "sampler": "euler_cfg++", "cfg_scale": 1},
        control=[Control(union_file(), picture, type="depth"), Control(t2i_adapter_file("sdxl"), picture)],
        ip_adapter=IPAdapter(ip_adapter_file("sdxl", "plus"), picture),
        image_encoder=image_encoder_file(),
    )


def test_opencl_runs_them_all_at_once(opencl_device):
    with (
        load(tiny_file("sdxl"), f"opencl:{opencl_device.index}") as pipe,
        load(tiny_file("sdxl"), "reference") as exact,
    ):
        assert_same_picture(everything(pipe), everything(exact))


@pytest.mark.parametrize("capability", [(8, 6), (9, 0)])
def test_on_a_card_they_need_no_fallback_and_no_second_copy_of_a_weight(capability):
    sdxl = ARCHITECTURES["sdxl"]
    plain = DenoiserStage(sdxl, "f16", 1, 128, 128, (DenoiserCall(77, True),))
    wirings = (IPAdapterWiring(0, cross_attentions(sdxl.unet), 16), PerturbedWiring(), FreeUWiring())
    steered = replace(plain, calls=(DenoiserCall(77, False, tripled=True),), wirings=wirings, seamless=True)
    plans = list(map(Planner(CudaBackend(imaginary_card(capability, cublas=True, cudnn=True))).plan, (plain, steered)))
    assert "torch" not in {call.kernel for call in plans[1].plan.calls()}
    before, after = ({weight for op in planned.ops for weight in op.weights.values()} for planned in plans)
    assert before == after
