"""Notes on how a repeat differs from the picture that it repeats, from the parameters of both."""

from collections.abc import Iterator

from impasto.checkpoints.lookup import SUFFIXES
from impasto.checkpoints.model_folder import UPSCALER_FILES
from impasto.checkpoints.sources import NamedFile
from impasto.pipeline.png_text.fields import FIELDS
from impasto.pipeline.png_text.recipe import Recipe
from impasto.pipeline.png_text.restore import control_model
from impasto.pipeline.png_text.syntax import PRODUCTS_FIELD, parse_hashes, plain, title

_MOST_LISTED = 20


def differences(old: Recipe, new: Recipe) -> Iterator[str]:
    """A note on each file that is not the one that made the picture, and on another precision or attention."""
    files = [
        (row.setting.replace("_", " ") if row.kind == "checkpoint" else row.kind, then, now)
        for row in FIELDS
        if row.kind and row.setting
        for then, now in _pairs(old, new, row.key)
    ]
    for unit, olds, news in (("ControlNet", old.units, new.units), ("IP-Adapter", old.adapters, new.adapters)):
        pairs = zip(olds.values(), news.values(), strict=False)
        files += [(unit, control_model(then), control_model(now)) for then, now in pairs]
    for kind, then, now in files:
        if any(then) and any(now) and _differ(then, now):
            yield f"The picture was made with the {kind} {title(*then).strip()[:170]}, not {title(*now)}."
    if (precision := old.fields.get("Precision")) not in (None, new.fields["Precision"]):
        yield f"The picture was made in {str(precision)[:20]}, not {new.fields['Precision']}."
    products, own = old.fields.get(PRODUCTS_FIELD), new.fields.get(PRODUCTS_FIELD)
    if products and not own:
        yield f"The picture was made with the file's weights multiplied in {products[:20]}, and this one without."
    if own and not products and precision == new.fields["Precision"]:
        yield f"The file's weights are multiplied in {own} here, and were not when the picture was made."
    if old.fields.get("Attention") == "8bit" != new.fields.get("Attention"):
        yield "The picture was made with 8-bit attention, and this one without."
    yield from _prompt_files(old, new)


def _pairs(old: Recipe, new: Recipe, key: str) -> list[tuple[NamedFile, NamedFile]]:
    """A field's files then and now. Programs number files in any order, so those that both have are left out."""
    then, now = ([recipe.file(each) for each in recipe.numbered(key)] for recipe in (old, new))
    gone = [file for file in then if all(_differ(file, other) for other in now)]
    added = [file for file in now if all(_differ(other, file) for other in then)]
    return [(old.file(key), new.file(key)), *zip(gone, added, strict=False)]


def _prompt_files(old: Recipe, new: Recipe) -> Iterator[str]:
    for kind, field in (("LoRA", "Lora hashes"), ("embedding", "TI hashes")):
        used = parse_hashes(new.fields.get(field, ""))
        for name, digest in parse_hashes(old.fields.get(field, ""))[:_MOST_LISTED]:
            own = [other for called, other in used if called.casefold() == name.casefold()]
            if own and digest not in own:
                made = f"The picture was made with the {kind} {title(name[:100], digest[:64])}"
                yield f"{made}, and the file of that name is another: [{own[0]}]."


def _differ(then: NamedFile, now: NamedFile) -> bool:
    """Whether two files differ. The hashes decide, where both have one of the same kind."""
    if then.digest and now.digest and (len(then.digest) == 8) == (len(now.digest) == 8):
        return then.digest[:10] != now.digest[:10]
    return bool(then.name) and _bare(then.name) != _bare(now.name)


def _bare(name: str) -> str:
    """A name without its folders and suffix, which programs differ in recording."""
    name = plain(UPSCALER_FILES.get(name, name)).replace("\\", "/").rpartition("/")[2].casefold()
    return next((name.removesuffix(suffix) for suffix in SUFFIXES if name.endswith(suffix)), name)
