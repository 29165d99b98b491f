"""`generate --from`: the settings and files of an earlier picture, under the flags that were given."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from impasto._files import user_path
from impasto.checkpoints.hashing import has_hash
from impasto.checkpoints.loading import locate
from impasto.checkpoints.lookup import listing
from impasto.checkpoints.model_folder import ModelEntry, ModelFolder, matches
from impasto.checkpoints.sidecars import OWN_VAE, vae_beside
from impasto.checkpoints.sources import NamedFile
from impasto.checkpoints.usual_folders import Kind
from impasto.errors import RequestError
from impasto.pipeline.events import Note, OnEvent, Progress
from impasto.pipeline.images.read import read_picture
from impasto.pipeline.model import Model
from impasto.pipeline.png_text.embedded import read_sidecar
from impasto.pipeline.png_text.recipe import Recipe, named_file
from impasto.pipeline.png_text.restore import Restored, control_model, flag_of, restore
from impasto.pipeline.png_text.syntax import EXACT_FIELD, parse_hashes, plain, title
from impasto.pipeline.request import Request

_MOST_NAMED = 5
_RECORD_VAES = ("Impasto", "ComfyUI")  # these never use a VAE beside the checkpoint without recording it


@dataclass(frozen=True)
class Repeat:
    settings: dict[str, Any]  # the keywords of `generate` that the picture supplies
    options: dict[str, Any]  # those of `load`
    units: dict[str, list[Any]]  # models and pictures in turn, as --control and --ip-adapter give them
    exact: bool  # whether its weights were widened to float32


def read_recipe(path: str) -> Recipe:
    """The recipe of a picture, or of the text file that A1111 can save beside one."""
    if not path.lower().endswith(".txt"):
        return Recipe.of(read_picture(path, "picture"), path)
    try:
        text = read_sidecar(user_path(path))
    except OSError as error:
        raise RequestError(f"Cannot read {path[:300]}: {error.strerror}.") from error
    if text is None:
        raise RequestError(f"{path[:300]} holds no parameters. Its last line should start with Steps.")
    return Recipe.parse(text)


def plan_repeat(recipe: Recipe, given: Mapping[str, Any], on_event: OnEvent) -> Repeat:
    """Find what the picture was made with. `given` holds the flags that were written, by their keywords.

    Whatever a flag could bring back and is missing is an error, unless the user allows that or only tries the demo.
    """
    models = ModelFolder.open(given.get("models"))
    finder, recorded = _Finder(models, on_event), recipe.file("Model")
    if "model" in given:
        name, path = locate(models.locate("checkpoint", given["model"]))
        called = recorded.name.replace("\\", "/").rpartition("/")[2]
        same = not any(recorded) or recorded.name == name or bool(matches(called, [ModelEntry(path.name, path)]))
        same = same or bool(recorded.digest and has_hash(path, recorded.digest))
        finder.use(path)
    else:
        found = finder("checkpoint", recorded)
        same = bool(found) or recorded in (("demo", None), ("", None))
        if same:
            given = {**given, "model": found}
        finder.use(found)
    restored = restore(recipe, given, finder, same_model=same)
    maker = recipe.fields.get("Version", "")
    if same and finder.beside and "vae" not in given and "VAE" not in recipe.fields and maker.startswith(_RECORD_VAES):
        restored.values["vae"] = OWN_VAE
    units = {
        "control": _units("control", "ControlNet", recipe.units, given, finder, restored),
        "ip_adapter": _units("ip_adapter", "IP-Adapter", recipe.adapters, given, finder, restored),
    }
    encoders = [finder("image encoder", named_file(unit.get("Image encoder", ""))) for unit in recipe.adapters.values()]
    if all(encoders) and 0 < len(units["ip_adapter"]) <= 2 * len(encoders):  # otherwise any that fits is looked for
        restored.values["image_encoder"] = encoders
    _check_embeddings(recipe, given, finder.models, restored)

    sentences = [f"The picture was made {rest}" for rest in restored.missing.values()]
    if sentences and not given.get("allow_missing") and ("model" in given or models.root):
        raise RequestError("\n".join([*sentences[:_MOST_NAMED], "To do without, pass --allow-missing."]))
    if not maker.startswith("Impasto"):
        sentences.append("Another program made the picture, so the result may differ from it.")
    for text in filter(None, [restored.note, *sentences]):
        on_event(Note(text))
    values = {**({"model": given["model"]} if "model" in given else {}), **restored.values}
    settings = {field.name: values.pop(field.name) for field in fields(Request) if field.name in values}
    return Repeat(settings, values, units, EXACT_FIELD in recipe.fields)


def for_model(settings: Mapping[str, Any], recipe: Recipe, model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """A repeat's settings with what the picture's maker left unsaid about this model, and without what it ignored."""
    settings, architecture = dict(settings), model.architecture
    settings["negative_prompt"] = given.get("negative_prompt", recipe.negative_prompt)
    if "guidance" not in given and architecture.defaults(model.training).guidance is None:
        settings.pop("guidance", None)
    if "shift" not in given and "Shift" not in recipe.fields:
        version = recipe.fields.get("Version", "")
        settings["shift"] = architecture.peer_shift(model.training, "Forge" if re.match(r"f\d", version) else version)
    return settings


def _units(
    setting: str,
    kind: Kind,
    recorded: Mapping[str, Mapping[str, str]],
    given: Mapping[str, Any],
    find: "_Finder",
    restored: Restored,
) -> list[Any]:
    """The units of the setting's flag, then each further recorded one with its pictures from the flag for those."""
    words, images, flag = list(given.get(setting, ())), list(given.get(f"{setting}_image", ())), flag_of(setting)
    further = list(recorded.items())[len(words) // 2 :]
    counts = [max(1, int(text)) if (text := unit.get("Images", "")[:3]).isdecimal() else 1 for _, unit in further]
    if len(images) > sum(counts):
        raise RequestError(f"{flag}-image was given for more than the picture records. Use {flag}.")
    for (key, unit), count in zip(further, counts, strict=True):
        made = f"with the {kind} {title(*control_model(unit))[:170]}"
        if not (path := find(kind, control_model(unit)) or find("ControlNet", control_model(unit))):
            restored.missing[key] = f"{made}, which was not found. Pass it and its picture with {flag}."
        elif len(images) < count:
            held = "a picture that it does not hold. Pass that" if count == 1 else f"{count} pictures. Pass each"
            restored.missing[key] = f"{made} and {held} with {flag}-image."
        else:
            own, images = images[:count], images[count:]
            words += [str(path), own if own[1:] else own[0]]
            continue
        break  # the later ones would take this one's recorded settings
    return words


def _check_embeddings(recipe: Recipe, given: Mapping[str, Any], models: ModelFolder, restored: Restored) -> None:
    """An embedding that is not found would be drawn as words. One that came in a LoRA has its name for a hash."""
    texts = given.get("prompt", recipe.prompt), given.get("negative_prompt", recipe.negative_prompt)
    words = "" if "prompt_list" in given else plain("\n".join(texts)).replace("\\", "").casefold()
    recorded = [pair for pair in parse_hashes(recipe.fields.get("TI hashes", "")) if re.fullmatch("[0-9a-f]+", pair[1])]
    folders = [user_path(folder) for folder in given.get("embedding_dir", ())] or models.folders("embedding")
    present = {plain(file.name).casefold() for file in listing(folders)} if recorded else set()
    for name, digest in recorded:
        if name.casefold() in words and name.casefold() not in present:
            made = f"with the embedding {title(name[:100], digest[:64])}"
            restored.missing[f"TI {name}"] = f"{made}, which was not found. Pass its folder with --embedding-dir."


class _Finder:
    """Finds recorded files in the models folder, and by name beside the checkpoint, where A1111 keeps its VAE."""

    def __init__(self, models: ModelFolder, on_event: OnEvent) -> None:
        self.models, self._on_event = models, on_event
        self.beside: list[ModelEntry] = []
        self._found: dict[tuple[Kind, NamedFile], Path | None] = {}

    def use(self, checkpoint: Path | None) -> None:
        if checkpoint:
            self.models = self.models.or_around(checkpoint)
            self.beside = [ModelEntry(path.name, path)] if (path := vae_beside(checkpoint)) else []

    def __call__(self, kind: Kind, file: NamedFile) -> Path | None:
        def report(done: int, total: int) -> None:
            self._on_event(Progress(f"Looking for the {kind} by its hash", done, total))

        if (kind, file) not in self._found:
            beside = matches(file.name, self.beside) if kind == "VAE" else []
            self._found[kind, file] = self.models.recorded(kind, *file, report, further=beside)
        return self._found[kind, file]
