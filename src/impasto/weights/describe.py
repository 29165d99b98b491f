"""What `impasto inspect` says about a file or folder."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from impasto.errors import ModelError
from impasto.graph.tensors import StoredTensor
from impasto.weights.checkpoint import Checkpoint
from impasto.weights.formats import open_file
from impasto.weights.kinds import CHECKPOINT, kind_of
from impasto.weights.loading import Location, locate, open_checkpoint, open_vae
from impasto.weights.settings import Settings
from impasto.weights.tensor_file import FileTensor, TensorFile

_NO_TRAINING = dict.fromkeys(("family", "prediction", "zero_terminal_snr", "native_size", "distillation"))


def describe(model: Location | None) -> dict[str, Any]:
    """JSON-ready, always with the same keys. A sound file that cannot be the model has the reason among its notes."""
    name, path = locate(model)
    if path.is_dir():
        if Settings(path / "config.json", optional=True).get("_class_name") != "AutoencoderKL":
            return _checkpoint(open_checkpoint(model, need_vae=False))
        kind, layout, tensors = "vae", "diffusers folder", list(open_vae(path).tensors.values())
        note = f"{name} is a VAE. Pass it with --vae, and a checkpoint with -m."
    else:
        file = open_file(path)
        kind, layout, tensors = kind_of(file).name, "single file", list(file.tensors.values())
        try:
            return _checkpoint(open_checkpoint(model, need_vae=False))
        except ModelError as error:
            note = str(error)
    head = {"name": name, "path": str(path), "kind": kind, "usable": False, "layout": layout}
    return {**head, **_NO_TRAINING, **_contents({kind: tensors}), "notes": [note]}


def _checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    training = checkpoint.training
    encoders = dict(zip(("text_encoder", "text_encoder_2"), checkpoint.text_encoders, strict=False))
    networks = {"unet": checkpoint.unet, "vae": checkpoint.vae, **encoders}
    return {
        "name": checkpoint.name,
        "path": str(checkpoint.path),
        "kind": CHECKPOINT.name,
        "usable": True,
        "layout": checkpoint.layout,
        "family": checkpoint.architecture.family,
        "prediction": training.prediction,
        "zero_terminal_snr": training.zero_terminal_snr,
        "native_size": training.native_size,
        "distillation": training.distillation,
        **_contents({name: tensors.values() for name, tensors in networks.items() if tensors}),
        "notes": [*checkpoint.notes, *([] if checkpoint.vae else ["There is no VAE: pass one with --vae."])],
    }


def _contents(networks: dict[str, Iterable[StoredTensor]]) -> dict[str, Any]:
    used: dict[TensorFile, set[str]] = {}
    summaries = {}
    for name, tensors in networks.items():
        types: Counter[str] = Counter()
        for tensor in tensors:
            assert isinstance(tensor, FileTensor)
            types[tensor.stored] += tensor.size
            used.setdefault(tensor.file, set()).add(tensor.key)
        summaries[name] = {"parameters": types.total(), "types": dict(types.most_common())}
    return {
        "networks": summaries,
        "ignored": sorted(key for file, keys in used.items() for key in file.tensors.keys() - keys),
        "metadata": {key: value for file in used for key, value in file.metadata.items()},
    }
