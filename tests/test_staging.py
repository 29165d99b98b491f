"""Staging folders: who gets a name, and what is swept. tests/cli/test_stopped_writers.py has whole commands."""

import errno
import os
import platform
import subprocess
import sys
from contextlib import ExitStack

import pytest

from impasto._files import write_atomically
from impasto._staging import publish, staging_folder

WRITER = """
import os, platform, sys
from pathlib import Path
from impasto._staging import publish, staging_folder

{setup}
target = Path(sys.argv[1])
with staging_folder(target.parent) as folder:
    (folder / "part").write_text(str(os.getpid()))
    print(folder.name, flush=True)
    input()
    try:
        publish(folder / "part", target, overwrite=False)
    except FileExistsError:
        sys.exit(3)
"""


@pytest.fixture
def start_writer(tmp_path):
    """Starts a process that has staged a file, and publishes it on a line of input. Gives it and its folder."""
    with ExitStack() as stack:

        def start(setup=""):
            command = [sys.executable, "-c", WRITER.format(setup=setup), tmp_path / "target"]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            folder = tmp_path / process.stdout.readline().decode().strip()
            assert (folder / "part").exists()
            return process, folder

        yield start


def kill(process):
    process.kill()
    process.wait()


def age(folder):
    for path in (*folder.iterdir(), folder):
        os.utime(path, (0, 0))


def survives_a_write(folder):
    write_atomically(folder.parent / "other", b"")
    return folder.exists()


@pytest.mark.parametrize("setup", ["", "del os.link"], ids=["hard links", "no hard links"])
def test_one_of_many_racing_processes_gets_the_name(start_writer, tmp_path, setup):
    writers = [start_writer(setup)[0] for _ in range(4)]
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    statuses = {writer.pid: writer.wait(60) for writer in writers}
    assert sorted(statuses.values()) == [0, 3, 3, 3]
    assert statuses[int((tmp_path / "target").read_text())] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["target"]


def test_a_dead_writer_is_swept_at_once_and_a_live_one_never(start_writer):
    (_, live), (doomed, dead) = start_writer(), start_writer()
    kill(doomed)
    age(live)
    assert not survives_a_write(dead)
    assert (live / "part").exists()


def test_another_machines_folder_is_swept_only_once_it_is_idle(start_writer):
    writer, folder = start_writer(f"platform.node = lambda: {'not ' + platform.node()!r}")
    kill(writer)  # a share that keeps locks apart shows a live writer's as free too
    assert survives_a_write(folder)
    age(folder)
    assert not survives_a_write(folder)


def test_without_locks_writing_works_and_only_idle_folders_are_swept(start_writer, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    writer, folder = start_writer()
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    assert survives_a_write(folder)
    kill(writer)
    age(folder)
    assert not survives_a_write(folder)


def test_a_folder_whose_writer_has_yet_to_lock_it_is_left(tmp_path):
    with staging_folder(tmp_path) as folder:
        pass
    folder.mkdir()
    assert survives_a_write(folder)
    age(folder)
    assert not survives_a_write(folder)


def test_the_users_own_files_are_never_swept(tmp_path):
    with staging_folder(tmp_path) as link:
        pass
    for name in (".impasto-notes.tmp", "kept"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine").touch()
        age(tmp_path / name)
    if os.name != "nt":
        link.symlink_to(tmp_path / "kept")
    write_atomically(tmp_path / "other", b"")
    assert (tmp_path / ".impasto-notes.tmp" / "mine").exists() and (tmp_path / "kept" / "mine").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows needs no placeholder")
def test_an_interrupt_leaves_no_placeholder_where_there_are_no_hard_links(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.delattr(os, "link")
    monkeypatch.setattr("pathlib.Path.replace", interrupt)
    with pytest.raises(KeyboardInterrupt), staging_folder(tmp_path) as folder:
        (folder / "part").touch()
        publish(folder / "part", tmp_path / "target", overwrite=False)
    assert list(tmp_path.iterdir()) == []
