"""The command list as Python writes it. native/tests damages every kind of command under the sanitizers."""

import struct

import numpy as np
import pytest

from impasto.backends.cpu import commands
from impasto.backends.cpu.commands import UNUSED, Operand, Rows, encode
from impasto.backends.cpu.extension import choose_isa, native


@pytest.fixture(scope="module")
def device():
    return native.Device(choose_isa(), 1)


def norm(offset=0):
    """Three tokens of eight channels, from buffer 0 to buffer 1."""
    rows = Rows(Operand(0, offset), 24, 8), Rows(UNUSED, 0, 0), Rows(UNUSED, 0, 0)
    return commands.NormCommand(*rows, UNUSED, UNUSED, Operand(1), 1, 3, 1, 8, True, 0.0, native.Storage.f32)


def test_a_list_holds_no_address_and_keeps_its_buffers_alive(device):
    data = encode([norm()])
    for scale in (2, -3):
        out = np.zeros(24, np.float32)
        loaded = device.load(data, [np.full(24, scale, np.float32).view(np.uint8), out.view(np.uint8)])
        np.full(24, np.nan, np.float32)  # it would take the place of a buffer that had been freed
        device.run(loaded)
        np.testing.assert_allclose(out, np.sign(scale), rtol=1e-6)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not a command list"),
        (struct.pack("<4q", commands.MAGIC, 9, 0, 0), "has version 9, and this build runs version 1"),
        (encode([norm()])[:-1], "Command 0 cannot run: the list is cut short"),
        (encode([norm(), norm(4)]), "Command 1 cannot run: an operand runs past the end"),
        (encode([norm(100)]), "lies outside its buffer"),
        (encode([norm()._replace(out=Operand(2))]), "no such buffer"),
        (encode([norm()._replace(out=UNUSED)]), "missing"),
        (encode([norm(2)._replace(tokens=2)]), "misaligned"),
        (encode([norm()._replace(storage=3)]), "out of range"),
        (encode([commands.AwaitCommand(2)], segments=2), "no such segment"),
        (encode([commands.SpillCommand(Operand(0), 96, 8)], spill_bytes=100), "past the end of the spill file"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_list_is_refused_when_it_is_loaded(device, data, complaint):
    with pytest.raises(native.CommandError, match=complaint):
        device.load(data, [np.zeros(96, np.uint8), np.zeros(96, np.uint8)])


def test_the_host_gets_its_commands_in_order_and_may_stop_the_list(device):
    seen, memory = [], np.arange(8, dtype=np.uint8)

    class Host:
        def fill(self, segment):
            seen.append(segment)

        def wait(self, segment):
            raise OSError(segment)

        def spill(self, data, position):
            seen.append((bytes(data), position))

        def restore(self, data, position):
            data[:] = bytes([position] * len(data))

    transfers = commands.RestoreCommand(Operand(0, 1), 2, 9), commands.SpillCommand(Operand(0), 4, 5)
    steps = commands.FillCommand(1), *transfers, commands.AwaitCommand(1), commands.FillCommand(0)
    with pytest.raises(OSError, match="1"):
        device.run(device.load(encode(steps, 2, 11), [memory]), Host())
    assert seen == [1, (bytes([0, 9, 9, 3]), 5)]
