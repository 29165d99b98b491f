"""The caps that the mutation tests run under can fail."""

import sys

import numpy as np
import pytest
from support.caps import capped


@pytest.mark.skipif(sys.platform == "win32", reason="nothing interrupts a case there")
def test_a_reader_that_hangs_is_stopped():
    with pytest.raises(pytest.fail.Exception, match="of CPU"), capped([1], seconds=0.02) as cases:
        for _ in cases:
            while True:
                pass


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_huge_allocation_fails_and_only_under_the_cap():
    with pytest.raises(MemoryError), capped([]):
        np.empty(1 << 30, np.uint8)
    assert np.empty(1 << 30, np.uint8).size


def test_the_closer_cap():
    with pytest.raises(AssertionError), capped([], traced_bytes=1 << 20):
        np.empty(2 << 20, np.uint8)
