"""The host's memory is predicted with the compilers' for as long as a job would need them."""

from dataclasses import replace

from support.cards import InterpretedBackend, imaginary_card
from support.internals import setup_of
from support.pipelines import PROMPT, load

from impasto.backends.cuda.compiled_plans import compiling_bytes, mark_compiled
from impasto.graph.builder import Builder
from impasto.graph.plan import make_plan
from impasto.pipeline.request import Request
from impasto.reports.dry_run import dry_run
from impasto.reports.memory import report_memory


def test_the_compilers_count_until_a_job_has_run(monkeypatch):
    backend = InterpretedBackend(triton=False)
    plain, job = backend.card, {"width": 32, "height": 32, "steps": 1, "cfg_scale": 1}
    monkeypatch.setattr("impasto.pipeline.devices.open_backend", lambda *_, **__: backend)

    def compilers_mib(pipe, **settings):
        """The plans stay those for torch's kernels, which are quicker here than Triton's interpreter."""
        run = dry_run(setup_of(pipe), Request(prompt=PROMPT, **job | settings))
        without = report_memory(run).usage.host_bytes
        backend.card = replace(plain, triton=True)
        more, backend.card = report_memory(run).usage.host_bytes - without, plain
        return more >> 20

    with load(None, "cuda", precision="f32") as pipe:
        assert compilers_mib(pipe) == 400
        pipe.generate(PROMPT, **job)
        assert (compilers_mib(pipe), compilers_mib(pipe, width=64)) == (0, 0)
    with load(None, "cuda", precision="f16") as pipe:
        assert compilers_mib(pipe) == 400


def plan_without_text(tokens, width=32):
    """As a transformer's last block drops its prompt's tokens."""
    g = Builder("step")
    graph = g.graph(picture=g.slice_tokens(g.input("joined", 1, tokens + 16, width), tokens, 16))
    return make_plan({"main": graph}, "bf16", lambda op: ("torch", 0))


def test_one_mark_serves_every_length_of_prompt(home):
    card = imaginary_card((9, 0))
    mark_compiled(plan_without_text(7), card)
    assert compiling_bytes([plan_without_text(8)], card) == 0 < compiling_bytes([plan_without_text(7, 64)], card)
    mark_compiled(plan_without_text(9), card)
    assert len(list((home / "kernels").iterdir())) == 1


def test_a_home_that_cannot_be_looked_into_only_lacks_marks(home, monkeypatch):
    """A name that is too long fails as a lack of permission does, and for root too."""
    monkeypatch.setenv("IMPASTO_HOME", str(home / ("x" * 300)))
    plan, card = plan_without_text(7), imaginary_card((9, 0))
    mark_compiled(plan, card)
    assert compiling_bytes([plan], card) == 400 << 20
