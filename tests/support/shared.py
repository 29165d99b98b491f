"""Reference data that lives beside the checkout and is not part of it."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("IMPASTO_TEST_DATA", Path(__file__).resolve().parents[3] / "shared"))


def shared_file(*parts):
    path = SHARED.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"reference data is absent: {'/'.join(parts)}")
    return path
