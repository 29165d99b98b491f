"""Run under oclgrind: every kernel's trial, with each operand in a buffer of just its size.

The argument is a JSON list of forms. A second names a source, and a third and fourth an edit to make in it; the last
form then runs once more, edited, after a line that says so.
"""

import json
import sys

from impasto.backends.opencl import variants
from impasto.backends.opencl.context import Context
from impasto.backends.opencl.device import describe, handles
from impasto.backends.opencl.lowering import Form
from impasto.backends.opencl.self_test import examine
from support.internals import forget_programs

if __name__ == "__main__":
    forms, *edit = sys.argv[1:]
    context = Context(describe(0, handles()[0]))
    # The simulator confuses a new buffer with a freed one that had its number, so none is freed.
    kept, allocate = [], context.allocate
    context.allocate = lambda nbytes: kept.append(allocate(nbytes)) or kept[-1]
    assert "Oclgrind" in context.device.name
    for fields in json.loads(forms):
        assert (problem := examine(Form(*fields), context)) is None, (fields, problem)
    if edit:
        name, old, new = edit
        assert old in variants.sources()[name]
        variants.sources()[name] = variants.sources()[name].replace(old, new)
        print("Edited.", file=sys.stderr, flush=True)
        forget_programs(context)
        examine(Form(*fields), context)
