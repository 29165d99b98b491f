"""`impasto bench`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from impasto.cli import console, options

if TYPE_CHECKING:
    from impasto.reports.op_times import OpTime

_COMMON_WORDS = ("weight", "bias", "gain", "stride=1", "pad=1")  # nearly every op's signature has these


def bench(
    model: options.ModelOrArchitecture = None,
    network: Annotated[
        str, Option(metavar="NAME", parser=str.lower, help="unet (one step of any denoiser) or vae (one decode).")
    ] = "unet",
    ops: Annotated[bool, Option("--ops", help="Also time each op by itself.")] = False,
    width: options.Width = None,
    height: options.Height = None,
    batch_size: options.BatchSize = 1,
    cfg_scale: options.CfgScale = None,
    tokens: options.Tokens = 75,
    negative_tokens: options.NegativeTokens = 0,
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
    """Time one step of the denoiser, or one decode.

    The time is the median of several runs after a warm-up. An architecture's name gets random weights.
    """
    from impasto.cli.progress import Display
    from impasto.pipeline.request import Request
    from impasto.reports.bench import run_benchmark
    from impasto.reports.dry_run import dry_run, open_setup

    choices = options.model_choices(vae, text_encoders, variant, models)
    setup = open_setup(model, options.device_options(device, precision, threads, conv, block_type, attention), choices)
    request = Request(
        width=width,
        height=height,
        batch_size=batch_size,
        cfg_scale=cfg_scale,
        engine=engine,
        reference=options.sized_references(reference),
    )
    job = dry_run(setup, request, tokens=tokens, negative_tokens=negative_tokens, max_memory=max_memory, models=models)
    for text in job.notes:
        console.note(text)
    with Display() as display:
        timing = run_benchmark(job, network, display, ops=ops)
    ops_seconds = sum(op.seconds for op in timing.ops)
    timed_ops = [_op_fields(op, ops_seconds) for op in timing.ops]
    if as_json:
        console.emit(
            {
                "milliseconds": 1e3 * timing.seconds,
                "network": network,
                "width": job.layout.passes[0].width,
                "height": job.layout.passes[0].height,
                "engine": job.engine,
                "device": setup.backend.device,
                "hardware": setup.backend.description,
                "precision": timing.precision,
                **({"ops": timed_ops} if ops else {}),
                "notes": [*job.notes, *display.notes],
            }
        )
        return
    console.say(f"{job.describe(network)}\n{job.describe_device()}")
    if ops:
        _show_ops(timed_ops, ops_seconds)
    console.say(f"{1e3 * timing.seconds:.2f} ms a {'step' if network == 'unet' else 'decode'} (median)")


def _show_ops(ops: list[dict[str, Any]], ops_seconds: float) -> None:
    console.say()
    headings = ("ms", "Share", "Calls", "GFLOP/s", "GB/s", "Kernel", "Size", "Op")
    console.table(headings, map(_op_row, ops), right=range(5))
    console.paragraph(
        f"\n{1e3 * ops_seconds:.2f} ms in all, each op timed by itself. Rates count the textbook method's work."
    )


def _op_fields(op: "OpTime", ops_seconds: float) -> dict[str, Any]:
    return {
        "op": op.op,
        "size": op.size,
        "kernel": op.kernel,
        "count": op.count,
        "milliseconds": 1e3 * op.seconds,
        "share": op.seconds / ops_seconds if ops_seconds else 0.0,
        "gflops": op.flops / op.seconds / 1e9 if op.seconds and op.flops else None,
        "gigabytes_per_second": op.nbytes / op.seconds / 1e9 if op.seconds else None,
    }


def _op_row(op: dict[str, Any]) -> tuple[str, ...]:
    rates = ("-" if rate is None else f"{rate:.1f}" for rate in (op["gflops"], op["gigabytes_per_second"]))
    size = "x".join(map(str, op["size"]))
    name = " ".join(word for word in op["op"].split() if word not in _COMMON_WORDS)
    return f"{op['milliseconds']:.3f}", f"{op['share']:.1%}", str(op["count"]), *rates, op["kernel"], size, name
