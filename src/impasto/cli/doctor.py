"""`impasto doctor`."""

from dataclasses import asdict

from impasto.cli import console, options


def doctor(as_json: options.Json = False) -> None:
    """Say what is installed, what is missing and how to get it."""
    from impasto.reports.doctor import diagnose

    diagnosis = diagnose()
    if as_json:
        console.emit(asdict(diagnosis))
        return
    console.table(("", "", ""), [(each.status, each.name, each.found) for each in diagnosis.findings])
    fixes: dict[str, list[str]] = {}
    for each in diagnosis.findings:
        if each.fix:
            fixes.setdefault(each.fix, []).append(each.name)
    for fix, names in fixes.items():
        console.paragraph(f"\n{', '.join(dict.fromkeys(names))}: {fix}")
    if diagnosis.device:
        console.say(f'\nImpasto will run on {diagnosis.device}. Try: impasto generate "a red circle"')
    else:
        console.paragraph(
            "\nNeither the CPU kernels, a card nor OpenCL can be used. Until then, --device reference runs, slowly."
        )
