"""Writes the settings that a picture records."""

from collections.abc import Iterator

from impasto._version import __version__
from impasto.checkpoints.sources import NamedFile
from impasto.pipeline.png_text.fields import FIELDS, Made
from impasto.pipeline.png_text.migrate import version_field
from impasto.pipeline.png_text.syntax import format_parameters


def parameters_text(made: Made) -> str:
    fields = {key: value for row in FIELDS for key, value in _spelled(row.key, row.write(made)) if value is not None}
    for conditioner in made.settings.conditioners:
        fields |= conditioner.png_fields()
    prompts = made.prepared.prompt, made.prepared.negative_prompt
    fields |= version_field(*prompts, str(fields.get("Lora hashes", "")))
    fields["Version"] = f"Impasto {__version__}"
    return format_parameters(*prompts, fields)


def _spelled(key: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, NamedFile):
        yield from ((f"{key} hash", value.digest), (key, value.name))
    elif isinstance(value, list):
        yield from ((f"{key} {number}", each) for number, each in enumerate(value, 1))
    else:
        yield key, f"{value:.10g}" if isinstance(value, float) else value
