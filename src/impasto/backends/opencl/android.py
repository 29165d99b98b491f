"""Android ships no OpenCL loader. A phone's maker leaves a driver among its own libraries, out of Termux's sight."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

INSTALL = (
    "In Termux, run `pkg install clang cmake ninja patchelf opencl-headers ocl-icd opencl-vendor-driver`, then "
    "`pip install scikit-build-core nanobind meson-python cython` and `pip install --no-build-isolation pyopencl`."
)
VENDOR_FOLDERS = (Path("/vendor/lib64"), Path("/system/vendor/lib64"))
_LIBRARIES = ("libOpenCL.so", "egl/libGLES_mali.so", "libPVROCL.so")  # Adreno and most others, Mali, PowerVR


def is_android() -> bool:
    """Whether this is Android, which Python calls Linux before 3.13."""
    return hasattr(sys, "getandroidapilevel") or "TERMUX_VERSION" in os.environ


def vendor_libraries() -> list[Path]:
    found = (folder / name for folder in VENDOR_FOLDERS for name in _LIBRARIES)
    return list(dict.fromkeys(path.resolve() for path in found if os.path.isfile(path)))  # noqa: PTH113 - never raises


def fix(works_with: Callable[[Mapping[str, str]], bool]) -> str:
    """Advice for when no driver loads. Each known way to reach one is tried, and the first that works is given."""
    libraries = vendor_libraries()
    if not libraries:
        folders = " or ".join(map(str, VENDOR_FOLDERS))
        return f"This phone has no OpenCL driver in {folders}, and none can be added. Use --device cpu."
    for variables in _ways(libraries):
        if works_with(variables):
            line = "export " + " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
            return f"The phone's driver loads after `{line}`. Run that in the shell that starts Impasto."
    verb = "reinstall" if _termux_copy().exists() else "install"  # the copy goes stale when Android is updated
    return (
        f"The phone has {libraries[0]}, but Termux cannot load it. Run `pkg install llvm patchelf ocl-icd`, then "
        f"`pkg {verb} opencl-vendor-driver`, then `impasto doctor` again."
    )


def _termux_copy() -> Path:
    return Path(os.environ.get("PREFIX", sys.base_prefix), "opt/vendor/lib/libOpenCL.so")


def _ways(libraries: list[Path]) -> Iterator[dict[str, str]]:
    """Ways to reach a driver, the least intrusive first: the vendor's folder has libraries that shadow Termux's.

    Some Adreno drivers cannot be reached through a loader, and have to take its place on the library path.
    """
    for library in libraries:
        yield {"OCL_ICD_VENDORS": str(library)}
    if _termux_copy().exists():
        yield {"LD_LIBRARY_PATH": str(_termux_copy().parent)}
    for library in libraries:
        folder = library.parent.parent if library.parent.name == "egl" else library.parent
        yield {"LD_LIBRARY_PATH": str(folder)}
        yield {"LD_LIBRARY_PATH": str(folder), "OCL_ICD_VENDORS": str(library)}
