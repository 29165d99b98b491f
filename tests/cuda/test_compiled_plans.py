"""The host's memory is predicted with the compilers' for as long as a job would need them."""

from dataclasses import replace

from support.cards import InterpretedBackend
from support.internals import setup_of
from support.pipelines import PROMPT, load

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
