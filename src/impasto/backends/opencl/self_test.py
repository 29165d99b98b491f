"""No kernel runs in this process until a child has built it and checked it against the reference.

A pass is remembered for the driver and the source. A failure is not, since its cause may be gone by the next run.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl

from impasto.backends.opencl import variants
from impasto.backends.opencl.child import ChildDiedError, ask, reply
from impasto.backends.opencl.context import Context, cache_folder, digest
from impasto.backends.opencl.device import OpenClDevice
from impasto.backends.opencl.lowering import Form, lower
from impasto.backends.opencl.self_test_cases import samples
from impasto.backends.opencl.single_op import relative_error
from impasto.backends.opencl.variants import KernelVariant

PATIENCE = 600.0  # seconds for one kernel
_LIMIT, _HALF_LIMIT = 1e-4, 2e-3  # the reference reads quantised weights rounded to float16
_FORMS_PER_CHILD, _MOST_CHILDREN = 3, 8
_MOST_LOG = 2000


class Failure(NamedTuple):
    kernel: str
    what: str
    log: str = ""


def variants_of(form: Form, device: OpenClDevice) -> list[KernelVariant]:
    return list(dict.fromkeys(each.variant for op in samples(form) for each in lower(op, form.kernel, form, device)))


class Trials:
    def __init__(self, device: OpenClDevice) -> None:
        self._device = device
        self._verdicts: dict[Form, Failure | None] = {}

    def failure(self, form: Form) -> Failure | None:
        self.hold([form])
        return self._verdicts[form]

    def hold(self, forms: Iterable[Form]) -> None:
        """Try the forms that have no verdict, in several processes where there are many."""
        new = [form for form in dict.fromkeys(forms) if form not in self._verdicts]
        self._verdicts |= {form: None for form in new if self._record(form).exists()}
        if not (new := [form for form in new if form not in self._verdicts]):
            return
        most = 2 if self._device.shares_host_memory else _MOST_CHILDREN  # a compiler can take hundreds of MiB
        children = max(1, min(len(new) // _FORMS_PER_CHILD, (os.cpu_count() or 1) // 2, most))
        abandoned = threading.Event()
        with ThreadPoolExecutor(children) as pool:
            others = [pool.submit(self._hold_in_turn, new[first::children], abandoned) for first in range(1, children)]
            try:
                self._hold_in_turn(new[::children], abandoned)
                for other in others:
                    other.result()
            finally:  # after Ctrl-C, no further trial is begun, and no kernel is blamed for its child's end
                abandoned.set()

    def _hold_in_turn(self, forms: Sequence[Form], abandoned: threading.Event) -> None:
        """After a failure the child ends, since its context may be spoilt, and another takes the rest."""
        waiting = list(forms)
        while waiting and not abandoned.is_set():
            request = {
                "device": asdict(self._device),
                "forms": list(map(asdict, waiting)),
                "sources": variants.sources(),
            }
            doing, failure = ["all", "opening the device"], None
            try:
                for kind, *details in ask(__name__, request, PATIENCE, {"PYOPENCL_NO_CACHE": "1"}):
                    if abandoned.is_set():
                        return
                    if kind == "passed":
                        self._remember(waiting.pop(0))
                    elif kind == "failed":
                        failure = Failure(doing[0], *details)
                    else:
                        doing = details
            except ChildDiedError as death:
                failure = failure or Failure(doing[0], f"the driver {death} while {doing[1]}", death.output)
            if waiting and not abandoned.is_set():
                self._verdicts[waiting.pop(0)] = failure or Failure(doing[0], f"the driver quit while {doing[1]}")

    def _record(self, form: Form) -> Path:
        sources = (variant.source for variant in variants_of(form, self._device))
        return cache_folder(self._device) / f"{digest(*sources)}.passed"

    def _remember(self, form: Form) -> None:
        self._verdicts[form] = None
        with suppress(OSError):
            cache_folder(self._device).mkdir(parents=True, exist_ok=True)
            self._record(form).touch()


def serve(request: dict[str, Any]) -> None:
    variants.sources().update(request["sources"])  # what passes is what the parent runs, even across an upgrade
    context = Context(OpenClDevice(**request["device"]))
    for fields in request["forms"]:
        if problem := examine(Form(**fields), context):
            reply(["failed", problem[0], problem[1][:_MOST_LOG]])
            return
        reply(["passed"])


def examine(form: Form, context: Context) -> tuple[str, str] | None:
    """What is wrong, and the driver's log."""
    needed, asked = variants_of(form, context.device), cl.kernel_work_group_info
    for variant in needed:
        reply(["doing", str(variant), "building it"])
        try:
            kernel = cl.Kernel(context.program(variant), variant.kernel)
        except cl.Error as error:
            return "it does not build", str(error)
        if (most := kernel.get_work_group_info(asked.WORK_GROUP_SIZE, context.handle)) < variant.threads:
            return f"it needs work groups of {variant.threads}, and the driver allows it {most}", ""
        if (used := kernel.get_work_group_info(asked.LOCAL_MEM_SIZE, context.handle)) > context.device.local_bytes:
            return f"it needs {used} bytes of local memory, and there are {context.device.local_bytes}", ""

    reply(["doing", " + ".join(map(str, needed)), "running it"])
    for op in samples(form):
        try:
            gap = relative_error(op, form.kernel, form.precision, form.stored or "float32", context)
        except cl.Error as error:
            return "it does not run", str(error)
        if not gap < (_HALF_LIMIT if form.precision == "f16" else _LIMIT):
            logs = (context.program(each).get_build_info(context.handle, cl.program_build_info.LOG) for each in needed)
            return f"it gives wrong numbers (a relative error of {gap:.1e})", "".join(logs)
    return None
