"""Says what a file is that holds no tensors. A download may have gone wrong, or the wrong file was named."""

import mimetypes
from pathlib import Path

_NAME_A_MODEL = "Name a .safetensors, .ckpt or .gguf file, or a diffusers folder."
_MODEL_SUFFIXES = (".safetensors", ".safetensor", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf")
_ARCHIVES = (b"7z\xbc\xaf", b"Rar!", b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # the last is zstd's
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")  # the last starts WebP
_OTHER_RUNTIMES = {".onnx": "an ONNX model", **dict.fromkeys((".trt", ".engine", ".plan"), "a TensorRT engine")}


def what_it_is(path: Path, start: bytes) -> str:
    """The rest of a sentence that names the file, and the way out. `start` is its first bytes."""
    text, suffix = start.removeprefix(b"\xef\xbb\xbf").lstrip(), path.suffix.lower()
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
    if start.startswith(_ARCHIVES):
        return "is an archive. Unpack it first."
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "is a bare pickle, not a file as PyTorch saves them. Use the model's .safetensors version."
    if suffix in _OTHER_RUNTIMES:
        return f"is {_OTHER_RUNTIMES[suffix]}, which Impasto does not open. Name the checkpoint that it was made from."
    # Only a file that is named like a model can be mended by downloading it again.
    is_download = suffix in _MODEL_SUFFIXES
    advice = "Download it again from the direct link, logged in if need be." if is_download else _NAME_A_MODEL
    if start.startswith(_PICTURES) or (mimetypes.guess_type(path.name)[0] or "").startswith("image/"):
        return f"is a picture, not a model. {advice}"
    if text.startswith((b"<", b'{"')):
        return f"is a web page or other text, not a model. {advice}"
    if len(start) < 10 and is_download:
        return f"is truncated: it has {len(start)} bytes. Download it again."
    if is_download:
        return "is not a .safetensors, .ckpt or .gguf file. Check the name, or download it again."
    return f"is not a model. {advice}"
