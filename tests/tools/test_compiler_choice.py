"""Which machines fetch Zig to build the CPU kernels."""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def settings_on(monkeypatch, tmp_path):
    """Gives the build's settings on a made-up machine, whose Python was built by g++."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools" / "backend")
    choice = importlib.import_module("compiler_choice")

    def settings(platform, programs=(), given=None, *, headers=True, android=False, **variables):
        if headers:
            (tmp_path / "Python.h").touch()
        system = SimpleNamespace(platform="win32" if platform.startswith("win") else "linux")
        if android:
            system.getandroidapilevel = lambda: 24
        config = SimpleNamespace(
            get_platform=lambda: platform, get_path=lambda _: tmp_path, get_config_var=lambda _: "g++ -pthread"
        )
        monkeypatch.setattr(choice, "sys", system)
        monkeypatch.setattr(choice, "sysconfig", config)
        monkeypatch.setattr(choice, "shutil", SimpleNamespace(which=lambda name: name if name in programs else None))
        monkeypatch.setattr(choice, "os", SimpleNamespace(environ={"PROGRAMFILES(X86)": str(tmp_path), **variables}))
        return choice.with_compiler(given or {})

    return settings


def zig_target(settings):
    return settings.get("cmake.define.ZIG_TARGET")


@pytest.mark.parametrize("platform", ["linux-x86_64", "linux-aarch64", "win-amd64"])
def test_a_machine_with_only_python_gets_zig_and_keeps_its_settings(settings_on, platform):
    settings = settings_on(platform, ["gcc", "cl"], {"cmake.args": "-DA=1;-DB=2", "build-dir": "here"})
    assert zig_target(settings) == "native" and Path(settings["cmake.toolchain-file"]).is_file()
    assert (settings["cmake.args"], settings["build-dir"]) == (["-DA=1", "-DB=2", "-GNinja"], "here")


@pytest.mark.parametrize(("programs", "used"), [(["clang++", "g++"], "g++"), (["clang++"], "clang++")])
def test_a_machines_own_compiler_is_used(settings_on, programs, used):
    assert settings_on("linux-x86_64", programs) == {"cmake.define.CMAKE_CXX_COMPILER": used}


@pytest.mark.skipif(os.name == "nt", reason="imitates a program with a script")
@pytest.mark.parametrize("answer", ["3f2a", ""])
def test_visual_studio_spares_the_download_only_with_its_clang(settings_on, tmp_path, answer):
    (folder := tmp_path / "Microsoft Visual Studio" / "Installer").mkdir(parents=True)
    (folder / "vswhere.exe").write_text(f"#!{sys.executable} -S\nprint({answer!r})")
    (folder / "vswhere.exe").chmod(0o755)
    assert settings_on("win-amd64")["cmake.args"] == ["-TClangCL" if answer else "-GNinja"]


@pytest.mark.parametrize(
    ("given", "variables"),
    [
        ({"cmake.args": "-TClangCL"}, {}),
        ({"cmake.define.CMAKE_CXX_COMPILER": "icx"}, {}),
        ({}, {"CXX": "clang++"}),
        ({}, {"CMAKE_ARGS": "-DCMAKE_TOOLCHAIN_FILE=mine.cmake"}),
    ],
)
def test_the_users_choice_is_left_alone(settings_on, given, variables):
    assert settings_on("win-amd64", given=given, **variables) == given


@pytest.mark.parametrize(
    ("platform", "machine"),
    [("linux-x86_64", {"headers": False}), ("linux-aarch64", {"android": True}), ("linux-loongarch64", {})],
)
def test_zig_is_not_asked_for_where_it_is_no_use_or_has_no_wheel(settings_on, platform, machine):
    assert settings_on(platform, **machine) == {}


def test_zig_can_be_asked_for_beside_a_compiler(settings_on):
    settings = settings_on("linux-x86_64", ["g++"], {"zig": "x86_64-windows-gnu"})
    assert zig_target(settings) == "x86_64-windows-gnu" and "zig" not in settings
