"""`impasto explain`."""

from typing import TYPE_CHECKING

from impasto._units import format_bytes
from impasto.cli import console, options

if TYPE_CHECKING:
    from impasto.reports.explain import Explanation


def explain(
    model: options.ModelOrArchitecture = None,
    width: options.Width = None,
    height: options.Height = None,
    batch_size: options.BatchSize = 1,
    cfg_scale: options.CfgScale = None,
    sampler: options.Sampler = None,
    tokens: options.Tokens = 75,
    negative_tokens: options.NegativeTokens = 0,
    prompt: options.CountedPrompt = None,
    negative_prompt: options.CountedNegative = None,
    hires_scale: options.HiresScale = None,
    hires_width: options.HiresWidth = None,
    hires_height: options.HiresHeight = None,
    hires_prompt: options.HiresPrompt = None,
    hires_negative_prompt: options.HiresNegative = None,
    hires_sampler: options.HiresSampler = None,
    image: options.Image = None,
    mask: options.Mask = None,
    only_masked: options.OnlyMasked = False,
    outpaint: options.Outpaint = None,
    tile_size: options.TileSize = None,
    vae: options.Vae = None,
    reference: options.SizedReference = None,
    text_encoders: options.TextEncoders = None,
    variant: options.Variant = None,
    models: options.Models = None,
    engine: options.Engine = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    attention: options.Attention = "auto",
    block_type: options.Type = None,
    conv: options.Conv = "auto",
    threads: options.Threads = None,
    max_memory: options.MaxMemory = None,
    as_json: options.Json = False,
) -> None:
    """Say which engine each pass would use, and why."""
    from impasto.pipeline.request import Request
    from impasto.reports.dry_run import dry_run, open_setup
    from impasto.reports.explain import explain_passes
    from impasto.reports.json import explanation_json

    choices = options.model_choices(vae, text_encoders, variant, models)
    setup = open_setup(model, options.device_options(device, precision, threads, conv, block_type, attention), choices)
    request = Request(
        prompt=prompt or "",
        negative_prompt=negative_prompt or "",
        width=width,
        height=height,
        batch_size=batch_size,
        cfg_scale=cfg_scale,
        sampler=sampler,
        hires_scale=hires_scale,
        hires_width=hires_width,
        hires_height=hires_height,
        hires_prompt=hires_prompt,
        hires_negative_prompt=hires_negative_prompt,
        hires_sampler=hires_sampler,
        image=image,
        mask=mask,
        only_masked=only_masked,
        outpaint=outpaint,
        tile_size=tile_size,
        engine=engine,
        reference=options.sized_references(reference),
    )
    job = dry_run(setup, request, tokens=tokens, negative_tokens=negative_tokens, max_memory=max_memory, models=models)
    for text in job.notes:
        console.note(text)
    if as_json:
        console.emit(explanation_json(job))
        return
    console.say(str(setup.target))
    for number, calls in enumerate(explain_passes(job), 1):
        for index, call in enumerate(calls):
            console.paragraph(f"\nPass {number}{', another call' * (index > 0)}, {call.summary}")
            _show_candidates(call)


def _show_candidates(call: "Explanation") -> None:
    if call.candidates:
        rows = [
            (
                f"{'*' if each.name == call.engine else ' '} {each.name}",
                "-" if each.distance is None else f"{each.distance:.3f}",
                format_bytes(each.memory_bytes),
                each.reason,
            )
            for each in call.candidates
        ]
        console.table(("  Engine", "Distance", "Memory", "Why"), rows, right={1, 2})
    if call.build_command:
        console.say(f"To tune for it: {call.build_command}")
