"""`impasto inspect`."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument

from impasto.cli import console, options
from impasto.errors import RequestError

# These limit the metadata that is shown, which may hold a whole thumbnail. --json has it all.
_MOST_ENTRIES, _MOST_CHARACTERS = 12, 100


def inspect(
    named: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as -m.")] = None,
    model: options.Model = None,
    vae: options.Vae = None,
    text_encoders: options.TextEncoders = None,
    variant: options.Variant = None,
    models: options.Models = None,
    as_json: options.Json = False,
) -> None:
    """Say what a model file or folder holds, from its headers."""
    from impasto.reports.describe import describe

    if named is not None and model is not None:
        raise RequestError("Two models are named. Inspect one at a time.")
    found = describe(model if named is None else named, options.model_choices(vae, text_encoders, variant, models))
    if as_json:
        console.emit(found)
        return
    console.table(("", ""), _rows(found))
    for text in found["notes"]:
        console.note(text)


def _rows(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from impasto.families.registry import family_title

    yield "Name", found["name"]
    yield "Path", found["path"]
    yield "Kind", f"{found['kind']}, {found['layout']}"
    if found["family"]:
        yield "Family", family_title(found["family"])
    if found["variant"]:
        yield "Variant", found["variant"]
    if found["design"]:
        yield "Design", found["design"]
    if found["usable"]:
        yield "Prediction", found["prediction"] + ", zero terminal SNR" * found["zero_terminal_snr"]
        yield "Native size", f"{found['native_size']} pixels"
        if found["distillation"]:
            yield "Distilled", found["distillation"]
    for name, network in found["networks"].items():
        count = network["parameters"]
        amount = f"{count / 1e6:,.1f} million" if count >= 100_000 else f"{count:,}"
        yield name, f"{amount} parameters, {' and '.join(network['types'])}"
    if found["missing"]:
        yield "Missing", ", ".join(found["missing"])
    if ignored := found["ignored"]:
        yield "Not used", f"{console.counted(len(ignored), 'tensor')}, such as {_short(ignored[0])}"
    entries = list(found["metadata"].items())
    for index, (key, value) in enumerate(entries[:_MOST_ENTRIES]):
        yield "" if index else "Metadata", _short(f"{key}: {value}")
    if len(entries) > _MOST_ENTRIES:
        yield "", f"and {len(entries) - _MOST_ENTRIES} more; --json has them all"


def _short(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 3]}..."
