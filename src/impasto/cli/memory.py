"""`impasto memory`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from impasto._files import user_path
from impasto._units import format_bytes, format_need
from impasto.cli import console, options
from impasto.errors import RequestError

if TYPE_CHECKING:
    from impasto.reports.dry_run import DryRun
    from impasto.reports.memory import MemoryReport
    from impasto.runtime.usage import Usage

_CONDITIONING = "keys, values and embeddings that all steps share"


def memory(
    model: options.ModelOrArchitecture = None,
    network: Annotated[
        str | None, Option(metavar="NAME", parser=str.lower, help="unet (any denoiser) or vae. Default: the whole job.")
    ] = None,
    plot: Annotated[str | None, Option(metavar="FILE", help="Draw the buffers' lifetimes into this .png file.")] = None,
    width: options.Width = None,
    height: options.Height = None,
    batch_size: options.BatchSize = 1,
    cfg_scale: options.CfgScale = None,
    sampler: options.Sampler = None,
    pag_scale: options.PagScale = None,
    freeu: options.FreeU = None,
    freeu_version: options.FreeUVersion = None,
    seamless: options.Seamless = False,
    step_cache: options.StepCache = None,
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
    hires_upscaler: options.HiresUpscaler = None,
    control: options.Control = None,
    control_type: options.ControlType = None,
    ip_adapter: options.IPAdapter = None,
    image_encoder: options.ImageEncoders = None,
    refiner: options.Refiner = None,
    taesd: options.Taesd = None,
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
    """Say how much memory a job would take, without loading weights."""
    from impasto.cli.controls import given_adapters, given_controls
    from impasto.pipeline.request import Request
    from impasto.reports.dry_run import dry_run, open_setup
    from impasto.reports.json import memory_json
    from impasto.reports.memory import report_memory

    if plot is not None:
        _check_plot_path(plot)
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
        pag_scale=pag_scale,
        freeu=freeu,
        freeu_version=freeu_version,
        seamless=seamless,
        step_cache=step_cache,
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
        hires_upscaler=hires_upscaler,
        engine=engine,
        reference=options.sized_references(reference),
        control=given_controls({"control": control, "control_type": control_type}),
        ip_adapter=given_adapters({"ip_adapter": ip_adapter}),
        image_encoder=image_encoder,
        refiner=refiner,
        taesd=taesd,
    )
    job = dry_run(setup, request, tokens=tokens, negative_tokens=negative_tokens, max_memory=max_memory, models=models)
    for text in job.notes:
        console.note(text)
    report = report_memory(job, network)
    saved = None if plot is None else _save_plot(job, report, plot)
    if as_json:
        console.emit({**memory_json(job, report), "plot": saved and str(saved.absolute())})
        return
    console.say(f"{job.describe(network)}\n{job.describe_device()}\n")
    assumed = "" if setup.model.checkpoint else f"from a {setup.model.architecture.published_type} file"
    _show_usage(report.usage, threads_bytes=setup.backend.fixed_scratch_bytes, weights_remark=assumed)
    network_name, _, op = report.usage.peak.partition(" ")
    console.say(f"Peak at {job.network_name(network_name)} {op}")
    if (host := report.usage.host_bytes) is not None:
        pinned = (
            f", of which {format_bytes(nbytes)} holds streamed weights" if (nbytes := report.usage.pinned_bytes) else ""
        )
        console.say(f"On the host, about {format_bytes(host)}{pinned}")
    if len(report.networks) > 1:
        _show_networks(job, report)
    if saved:
        console.say(f"\nPlot: {saved}")


def _check_plot_path(plot: str) -> None:
    from impasto.pipeline.images.save import check_writable

    if (target := user_path(plot)).suffix.lower() != ".png":
        raise RequestError(f"Cannot write {plot}: the plot is a PNG. Name a .png file.")
    check_writable(target)


def _save_plot(job: "DryRun", report: "MemoryReport", plot: str) -> Path:
    """Draw the buffers of the job's largest stage, and return where the picture was saved."""
    from impasto.pipeline.images.save import save_png
    from impasto.reports.plot import draw_lifetimes

    title, target = job.describe(report.largest_network), user_path(plot)
    picture = draw_lifetimes(report.largest, title, job.describe_device())
    if (saved := save_png(picture, title, target)) != target:
        console.note(f"{plot} exists and is kept, so the plot is saved as {saved.name}.")
    return saved


def _show_networks(job: "DryRun", report: "MemoryReport") -> None:
    shared = "One is in memory at a time" if job.layout.savings.release else "They share one compute buffer"
    console.say(f"\nBy network. {shared}.")
    rows = [
        (job.network_name(name), *map(format_bytes, (each.weights_bytes, each.compute_bytes, each.conditioning_bytes)))
        for name, each in report.networks.items()
    ]
    console.table(("Network", "Weights", "Compute buffer", "Conditioning"), rows, right={1, 2, 3})


def _show_usage(usage: "Usage", *, threads_bytes: int, weights_remark: str) -> None:
    scratch = f"with {format_bytes(threads_bytes)} of scratch for the threads" if threads_bytes else ""
    rows = [
        ("Weights", usage.weights_bytes, weights_remark),
        ("Compute buffer", usage.compute_bytes, scratch),
        ("Conditioning", usage.conditioning_bytes, _CONDITIONING if usage.conditioning_bytes else "none at the peak"),
        ("Reserve", usage.reserve_bytes, "estimated: process or driver, and finished pictures"),
    ]
    parts = [(name, format_bytes(nbytes), remark) for name, nbytes, remark in rows]
    console.table(("", "", ""), [*parts, ("Total", format_need(usage.total_bytes), "")], right={1})
