"""Finds the registers that a kernel's PTX may read before it has written them.

ptxas 13.0 can take such a register to have one value throughout. Whether it does depends on how the code before it was
optimised, and NVRTC keeps some optimiser settings from earlier compilations in the process, other libraries' too.
"""

import re

from impasto.backends.cuda import nvrtc

_REGISTER = re.compile(r"%(?:r|rd|rs|f|fd|p)\d+")
_STATEMENT = re.compile(r"(?:@!?(\S+)\s+)?([\w.:]+)\s*(\{[^}]*\}|[^,]*)(.*)", re.DOTALL)
_WITHOUT_RESULT = ("bar.sync", "bar.arrive", "barrier.sync", "bar.warp", "nanosleep")


def unwritten_registers(module):
    """Compiles a module, and gives the registers that are live at the start of each kernel that has any."""
    ptx = re.sub(r"//.*", "", nvrtc.ptx(module.source, module.architecture))
    kernels = re.findall(r"\.entry (\w+)\(.*?^\{$(.*?)^\}$", ptx, re.DOTALL | re.MULTILINE)
    assert kernels
    return {name: sorted(live) for name, body in kernels if (live := _live_at_start(body))}


def _live_at_start(body):
    steps, labels = [], {}
    for text in re.split(r";|(?<=\d:)\n", body):
        if (text := text.strip("{} \t\n")).startswith("$"):
            labels[text.removesuffix(":")] = len(steps)
        elif text and not text.startswith("."):
            steps.append(_STATEMENT.match(re.sub(r"^\w+: ", "", text)).groups(""))

    live = [set() for _ in range(len(steps) + 1)]
    while True:
        before = sum(map(len, live))
        for at, (guard, name, first, rest) in reversed(list(enumerate(steps))):
            writes = not first.startswith("[") and not name.startswith(_WITHOUT_RESULT)
            jumps = name.startswith("bra") and first in labels
            after = live[at + 1] if guard or not (jumps or name in ("ret", "exit")) else set()
            after = after | live[labels[first]] if jumps else after
            written = set(_REGISTER.findall(first)) if writes and not guard else set()
            live[at] = after - written | set(_REGISTER.findall(f"{guard} {'' if writes else first} {rest}"))
        if sum(map(len, live)) == before:
            return live[0]
