"""A bundle is a ZIP file, so that its members are compressed, checksummed and read only when they are needed."""

import io
import json
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from impasto._files import write_atomically
from impasto.bundle.contents import MANIFEST, BundleSpec, members
from impasto.errors import RequestError

_MAX_MANIFEST_BYTES = 64 << 20


def write_bundle(path: Path, spec: BundleSpec, progress: Callable[[int, int], None] = lambda done, total: None) -> int:
    """Write the bundle, and return its size. It replaces only another bundle."""
    stream = io.BytesIO()
    try:
        if path.exists() and not _is_bundle(path):
            raise RequestError(f"{path} exists and is not a bundle. Name another file with -o.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(stream, "w") as archive:
            for name, data in members(spec, progress):
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # with no date, so that it repeats
        write_atomically(path, stream.getvalue())
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror or error}. Name another file with -o.") from error
    return stream.tell()


def _is_bundle(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as archive, archive.open(MANIFEST) as manifest:
            return "first_filter" in json.loads(manifest.read(_MAX_MANIFEST_BYTES))
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, RuntimeError):
        return False
