"""A virtual environment inside the checkout, with Impasto installed in it. Only the standard library is needed."""

import ast
import hashlib
import os
import subprocess
import sys
import sysconfig
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_BUILD_INPUTS = ("pyproject.toml", "CMakeLists.txt", "native/CMakeLists.txt", "native/src/**/*", "tools/backend/*")
_FIND_KERNELS = "import impasto.backends.cpu._native as kernels; print(kernels.__file__)"
# uv reads none of pip's settings. Each has its variable here, and what separates several values in that.
_UV_VARIABLES = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "constraint": ("UV_CONSTRAINT", " "),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
}
_ONLY_PIP = {"no-index", "proxy", "client-cert"}

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(f"Impasto needs Python 3.10 or newer, and this is {sys.version.split()[0]}.")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Environment:
    def __init__(self, name: str, *, inherit: bool = False) -> None:
        """`name` is the environment's folder. With `inherit`, it also uses the packages that this Python has."""
        self.folder, self._inherit = ROOT / name, inherit
        self.programs = self.folder / ("Scripts" if sysconfig.get_platform().startswith("win") else "bin")
        self.python = str(self.programs / "python")
        self._stamp = self.folder / "impasto-installed"
        self._uv: dict[str, str] | None = None

    @property
    def is_current(self) -> bool:
        """Whether the dependencies and the C++ are up to date. Python sources are used in place."""
        return self._stamp.is_file() and self._stamp.read_text() == _digest()

    def create(self) -> None:
        say(f"Setting up {self.folder}. This takes a few minutes, once.")
        self._stamp.unlink(missing_ok=True)
        options = ["--system-site-packages"] if self._inherit else []
        if subprocess.run([sys.executable, "-m", "venv", *options, self.folder], stdout=sys.stderr).returncode:
            sys.exit("Python cannot make a virtual environment. On Debian or Ubuntu: apt install python3-{venv,dev}")

    def pip(self, *arguments: str) -> str:
        """Runs pip and returns its output, which is shown only if pip fails."""
        done = self.capture(self.python, "-m", "pip", "--disable-pip-version-check", *arguments)
        if done.returncode:
            sys.exit(f"{done.stdout}\npip {' '.join(arguments)} failed.")
        return done.stdout

    @cached_property
    def pip_settings(self) -> dict[str, str]:
        listed = dict(line.split("=", 1) for line in self.pip("config", "list").splitlines() if "=" in line)
        return {
            key.removeprefix(section): ast.literal_eval(value)
            for section in ("global.", "install.", ":env:.")  # the later wins
            for key, value in listed.items()
            if key.startswith(section)
        }

    def prefer_uv(self) -> None:
        """Has uv do the installing where it can, since it is several times faster than pip.

        uv is told to look where pip would. It cannot see inherited packages.
        """
        if self._inherit or _ONLY_PIP & self.pip_settings.keys():
            return
        if self.capture(self.python, "-m", "pip", "install", "--only-binary=uv", "uv").returncode == 0:
            self._uv = {"UV_INDEX_STRATEGY": "unsafe-best-match"} | {  # which is pip's way
                variable: separator.join(self.pip_settings[setting].split())
                for setting, (variable, separator) in _UV_VARIABLES.items()
                if setting in self.pip_settings
            }

    def install(self, *arguments: str) -> str:
        if self._uv:
            uv = [str(self.programs / "uv"), "pip", "install", "--python", self.python, "--reinstall-package=impasto"]
            done = self.capture(*uv, *arguments, **self._uv)
            if done.returncode == 0:
                return done.stdout
            say("uv failed, so pip takes over.")
            self._uv = None
        return self.pip("install", "--no-compile", *arguments)  # most modules are never imported

    def install_impasto(self, extras: str = "", *others: str, strict: bool = False) -> None:
        """Installs this checkout. With `strict`, a compiler warning is an error, and so are missing CPU kernels."""
        say("Installing Impasto and compiling its CPU kernels.")
        options = ["--config-settings=cmake.define.IMPASTO_WERROR=ON"] * strict
        log = self.install("--verbose", *options, *others, "--editable", f"{ROOT}{extras}")
        found = subprocess.run([self.python, "-c", _FIND_KERNELS], capture_output=True, text=True, errors="replace")
        if found.returncode == 0 and self.folder.name in Path(found.stdout.strip()).parts:
            self._stamp.write_text(_digest())
            return
        (self.folder / "install.log").write_text(log, encoding="utf-8")
        problem = f"The CPU kernels were not built; {self.folder / 'install.log'} says why."
        if strict:
            sys.exit(f"{log}\n{found.stderr}{problem}")
        say(f"{problem} The next run tries again.")

    def run(self, *command: str, cwd: Path | None = None, **variables: str) -> int:
        """Runs a command with the environment's programs first on the path, and returns its exit status."""
        child = subprocess.Popen(command, cwd=cwd, env=self._variables() | variables)
        try:
            return child.wait()
        except KeyboardInterrupt:  # the child got it too, and ends in its own way
            sys.exit(child.wait() or 130)

    def capture(self, *command: str, cwd: Path | None = None, **variables: str) -> subprocess.CompletedProcess[str]:
        """Runs a command as `run` does, but keeps all that it prints in the result's `stdout`."""
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        return subprocess.run(command, cwd=cwd, env=self._variables() | variables, **streams)

    def _variables(self) -> dict[str, str]:
        path = os.pathsep.join([str(self.programs), os.environ.get("PATH", os.defpath)])
        return os.environ | {"PATH": path, "PYTHONDONTWRITEBYTECODE": ""}  # `install` leaves compiling to first imports


def _digest() -> str:
    digest = hashlib.sha256(f"{ROOT} {sys.version}".encode())
    for path in sorted(path for pattern in _BUILD_INPUTS for path in ROOT.glob(pattern) if path.is_file()):
        digest.update(path.read_bytes())
    return digest.hexdigest()
