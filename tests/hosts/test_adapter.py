"""The adapter on the tensors of a host whose UNet is LDM's."""

import re
from dataclasses import replace

import pytest
import torch
from support import internals, ldm
from support.engines import engine
from support.internals import setup_of

from impasto.backends.cpu.backend import CpuBackend
from impasto.engines.store import EngineStore
from impasto.hosts.adapter import Adapter
from impasto.hosts.layers import ChangeDetector
from impasto.hosts.ldm import LdmUNetTakeover
from impasto.hosts.tensors import HostPatch, HostTensor


class Host:
    def __init__(self, unet=None, precision="auto"):
        self.unet, self.said, self.warned = unet or ldm.UNetModel(), [], []
        self.takeover = LdmUNetTakeover(Adapter(precision, self.said.append, self.warned.append))

    def __call__(self, x, timesteps, context, y=None, control=None):
        def work():
            self.takeover.refresh(self.unet, x.device, None)
            return self.takeover.predict(x, timesteps, context, y, control, x.dtype)

        return self.takeover.attempt(self.unet, work)

    def error(self, *given):
        return ldm.error(self(*given), self.unet(*given))

    def save(self, spec):
        target = setup_of(self.takeover.adapter).target
        return EngineStore().save(replace(engine(spec, target), context_width=ldm.CONTEXT))


def test_a_host_that_sends_one_row_gets_one_row_back_at_each_prompt_length(work):
    host, (x, time, _) = Host(), ldm.inputs(rows=1)
    prompt, negative = ldm.noise(1, 154, ldm.CONTEXT), ldm.noise(1, 77, ldm.CONTEXT, seed=1)
    for context in (prompt, negative, prompt, negative):
        assert host(x, time, context).shape == (1, 4, 8, 8)
        assert host.error(x, time, context) < 1e-4
    assert [line.partition(":")[0] for line in host.said] == [
        "64x64, 1 image, 76-150 tokens",
        "64x64, 1 image, up to 75 tokens",
    ]
    assert work["bind"] == 2


@pytest.mark.parametrize("rows", [2, 3, 4])
def test_rows_keep_their_own_time_prompt_label_and_residuals(rows):
    host = Host(ldm.UNetModel(added=24))
    x, time, context = ldm.inputs(rows)
    assert host.error(x, time, context, ldm.noise(rows, 24), ldm.control(rows)) < 1e-4


def test_halves_that_are_equal_share_work_and_keep_their_order():
    host = Host(ldm.UNetModel(added=24))
    (x, time, _), context = ldm.inputs(2), ldm.noise(4, 77, ldm.CONTEXT)
    assert host.error(torch.cat([x, x]), torch.cat([time, time]), context, ldm.noise(4, 24), ldm.control(4)) < 1e-4
    assert internals.bound_calls_paired(host.takeover.adapter) == [True]


def test_a_prompt_that_is_changed_in_place_is_noticed():
    host, (x, time, context) = Host(), ldm.inputs()
    with torch.inference_mode(), torch.autocast("cpu"):
        context = context.clone()
        host(x, time, context)
        got = host(x, time, context.neg_())
    assert ldm.error(got, host.unet(x, time, context)) < 1e-4


def test_each_call_gets_the_engine_for_its_own_shape_and_a_batch_is_split_to_fit():
    host = Host()
    host(*ldm.inputs())
    host.save("name=small,size=64")
    host.save("name=large,size=64:128:128")
    host.takeover.begin()
    host.said.clear()
    for size, rows in ((8, 2), (8, 2), (16, 2), (8, 6)):
        assert host.error(*ldm.inputs(rows, size), None, ldm.control(rows, size)) < 1e-4
    assert ["engine small" in line for line in host.said] == [True, False, True]
    assert "engine large" in host.said[1]
    assert "split into calls of 1 image" in host.said[2]

    EngineStore().pin("large")
    host.takeover.begin()
    host(*ldm.inputs())
    assert "engine large" in host.said[-1]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 5e-3), (torch.bfloat16, 2e-2)])
def test_auto_is_the_hosts_type(dtype, limit):
    host, given = Host(ldm.UNetModel().to(dtype)), ldm.inputs()
    x, time, context = given[0].to(dtype), given[1], given[2].to(dtype)
    got = host(x, time, context)
    assert got.dtype == dtype
    assert 1e-4 < ldm.error(got.float(), host.unet.float()(x.float(), time, context.float())) < limit


def test_only_changed_weights_are_packed_again_and_nothing_is_bound(work):
    host, given = Host(), ldm.inputs()
    host(*given)
    work.clear()
    host.takeover.begin()
    host(*given)
    assert not work
    host.unet.out[2].weight.data += 0.01  # as peft fuses, which torch does not count as a write
    host.unet.time_embed[0].bias[-1] += 1
    host.takeover.begin()
    assert host.error(*given) < 1e-4
    assert work == {"pack": 2}


def _tile(unet):
    unet.out[2].padding_mode = "circular"


CHANGES = {
    "the layer out.2 is hooked": lambda unet: unet.out[2].register_forward_hook(lambda *_: None),
    "the layer out.0 is hooked": lambda unet: setattr(unet.out[0], "forward", lambda x: x),
    "the layer out.1 is a ReLU": lambda unet: unet.out.__setitem__(1, torch.nn.ReLU()),
    "seamless tiling is on": _tile,
    "the model has extra.bias": lambda unet: unet.add_module("extra", torch.nn.Linear(2, 2)),
    "the UNet is of an unknown design": lambda unet: setattr(
        unet.middle_block[1].transformer_blocks[0].attn1, "heads", 4
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_layer_sends_the_job_to_the_host_with_one_note_and_frees_our_memory(reason):
    host, given = Host(), ldm.inputs()
    host(*given)
    detector = ChangeDetector(host.unet)
    assert not detector.changed()
    CHANGES[reason](host.unet)
    assert detector.changed()
    host.takeover.begin()
    assert host(*given) is None
    assert host(*given) is None
    assert host.warned == [f"The host's own UNet runs this job, because {reason}."]
    assert host.takeover.adapter.held_bytes == 0


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (ldm.inputs(tokens=80), "the prompt has 80 rows"),
        ((*ldm.inputs(), ldm.noise(2, 24)), "the added conditioning is not expected"),
        ((*ldm.inputs(), None, ldm.control(size=16)), "the input residual_0_0 has the shape"),
    ],
)
def test_inputs_that_do_not_fit_go_to_the_host_and_the_next_job_comes_back(given, reason):
    host = Host()
    assert host(*given) is None
    assert reason in host.warned[0]
    host.takeover.begin()
    assert host.error(*ldm.inputs()) < 1e-4


def test_a_job_that_does_not_fit_the_free_memory_is_declined_before_anything_is_allocated(work, monkeypatch):
    host, free = Host(), [1 << 40]
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda backend: free[0])
    host(*ldm.inputs())
    needed = host.takeover.adapter.held_bytes
    host, free[0] = Host(), needed - 1
    work.clear()
    assert host(*ldm.inputs()) is None
    assert re.search(r"because it needs .*iB more in Impasto, and cpu has .*iB free", host.warned[0])
    assert not work
    host.takeover.begin()
    free[0] = needed
    assert host.error(*ldm.inputs()) < 1e-4
    free[0] = 0  # what is held already is not asked for again, but a larger arena is
    assert host(*ldm.inputs(rows=1)) is not None
    assert host(*ldm.inputs(size=32)) is None


def test_the_hosts_weights_leave_the_card_first_where_two_copies_do_not_fit(monkeypatch):
    host, on_card = Host(), [True]
    monkeypatch.setattr("impasto.hosts.takeover.is_on_cpu", lambda module: not on_card[0])
    monkeypatch.setattr(host.unet, "to", lambda device: on_card.insert(0, False))
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda backend: 0 if on_card[0] else 1 << 40)
    assert host.error(*ldm.inputs()) < 1e-4
    assert not host.warned


def test_a_weak_lora_survives_in_bfloat16():
    base = ldm.noise(64, 256).bfloat16()
    merged = HostTensor(base, base.device, HostPatch(None, lambda weight: weight * 1.001)).resident
    assert merged.dtype == torch.bfloat16
    assert (merged.float().abs().sum() / base.float().abs().sum()).item() == pytest.approx(1.001, abs=2e-4)


def test_a_precision_that_the_device_lacks_is_named():
    host = Host(precision="fp8")
    assert host(*ldm.inputs()) is None
    assert "cpu has no fp8" in host.warned[0]
