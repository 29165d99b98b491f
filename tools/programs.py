"""The system programs that some tests need, and their installation on Debian and Ubuntu."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from environment import say

# Each package, with a command or a file that it brings.
_PACKAGES = {
    "chromium": "chromium",
    "g++": "c++",
    "g++-aarch64-linux-gnu": "aarch64-linux-gnu-g++",
    "oclgrind": "oclgrind",
    "pocl-opencl-icd": "/etc/OpenCL/vendors/pocl.icd",
    "qemu-user": "qemu-aarch64",
}
_APT = ("apt-get", "-qq", "-o", "DPkg::Lock::Timeout=120", "-o", "DPkg::Options::=--force-unsafe-io")


def missing_packages() -> list[str]:
    def present(sign: str) -> bool:
        return Path(sign).exists() if sign.startswith("/") else shutil.which(sign) is not None

    return [package for package, sign in _PACKAGES.items() if not present(sign)]


def install_packages() -> None:
    """Installs the missing packages, and exits if one is still missing, since its tests would skip."""
    if not (wanted := missing_packages()):
        return
    say(f"Installing {', '.join(wanted)}.")
    log = ""
    for arguments in (["update"], ["install", "--no-install-recommends", *wanted]):
        variables = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        done = subprocess.run([*_APT, *arguments], env=variables, capture_output=True, text=True, errors="replace")
        log += done.stdout + done.stderr
    if missing := missing_packages():
        sys.exit(f"{log}\nThese could not be installed: {', '.join(missing)}.")
