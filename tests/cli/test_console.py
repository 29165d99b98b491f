import io

import pytest

from impasto.cli import console


class Interrupted(io.StringIO):
    """Ctrl-C arrives just after the first write."""

    def write(self, text):
        is_first = not self.tell()
        super().write(text)
        if is_first:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("name", "printer"), [("stdout", console.say), ("stderr", console.note)])
def test_ctrl_c_does_not_join_two_lines(monkeypatch, name, printer):
    monkeypatch.setattr(f"sys.{name}", stream := Interrupted())
    with pytest.raises(KeyboardInterrupt):
        printer("a-2.png")
    printer("a-3.png")
    assert stream.getvalue().splitlines() == ["a-2.png", "a-3.png"]
