"""`impasto generate`."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from impasto.cli import console, options
from impasto.errors import DeviceError, ModelError, RequestError

if TYPE_CHECKING:
    from impasto.cli.outputs import Outputs
    from impasto.cli.repeat import Repeat
    from impasto.pipeline.batching import BatchPipeline
    from impasto.pipeline.events import PassReport
    from impasto.pipeline.png_text.recipe import Recipe

_SCHEDULERS = "normal, karras, exponential, sgm_uniform, ays, simple, beta, kl_optimal, trailing, leading or lcm"


def generate(
    context: Context,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="What to draw, in A1111's syntax. Put it in quotes.")
    ] = None,
    negative_prompt: Annotated[
        str, Option("-n", "--negative", "--negative-prompt", metavar="TEXT", help="What to steer away from.")
    ] = "",
    model: options.Model = None,
    models: options.Models = None,
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="PATH", help="A .png file or a folder. Default: PROMPT-SEED.png, here."),
    ] = None,
    width: options.Width = None,
    height: options.Height = None,
    steps: Annotated[int | None, Option(metavar="N", help="Default: the model's own; 20 for SD.")] = None,
    cfg_scale: options.CfgScale = None,
    guidance: Annotated[
        float | None, Option(metavar="G", help="The guidance that FLUX.1 embeds. Default: 3.5, or 30 for Fill.")
    ] = None,
    cfg_rescale: Annotated[
        float | None, Option(metavar="X", help="From 0 to 1: against the burnt look of strong guidance. Default: 0.")
    ] = None,
    pag_scale: options.PagScale = None,
    freeu: options.FreeU = None,
    freeu_version: options.FreeUVersion = None,
    seamless: options.Seamless = False,
    step_cache: options.StepCache = None,
    seed: Annotated[
        int | None, Option("-s", "--seed", metavar="N", help="Of the first image; the next count up. Default: random.")
    ] = None,
    variation_seed: Annotated[
        int | None, Option(metavar="N", help="A second seed. It counts up in place of --seed. Default: random.")
    ] = None,
    variation_strength: Annotated[
        float | None, Option(metavar="X", help="How far the noise turns toward the second seed's, from 0 to 1.")
    ] = None,
    count: Annotated[
        int | None, Option("-b", "--count", metavar="N", help="Images in all. Default: --batch-size.")
    ] = None,
    batch_size: options.BatchSize = 1,
    sampler: options.Sampler = None,
    scheduler: Annotated[
        str | None, Option(metavar="NAME", help=f"{_SCHEDULERS}. Default: normal, or the model's own.")
    ] = None,
    shift: Annotated[
        float | None,
        Option(metavar="K", help="Flow models: above 1, more steps go to high noise. Default: the model's."),
    ] = None,
    zero_terminal_snr: Annotated[
        bool, Option("--zero-terminal-snr", help="For a model that was trained so and does not say it.")
    ] = False,
    eta: Annotated[
        float | None, Option(metavar="X", help="The new noise in each step. Default: 1, or 0 for ddim.")
    ] = None,
    noise_seed_delta: Annotated[
        int, Option(metavar="N", help="A1111's ENSD: added to the seed of the noise in each step.")
    ] = 0,
    rng: Annotated[
        str, Option(metavar="NAME", help="The noise of a seed: philox (A1111's NV) or cpu (torch's).")
    ] = "philox",
    clip_skip: Annotated[int, Option(metavar="N", help="2 leaves out the text encoder's last layer.")] = 1,
    hires_scale: options.HiresScale = None,
    hires_width: options.HiresWidth = None,
    hires_height: options.HiresHeight = None,
    hires_prompt: options.HiresPrompt = None,
    hires_negative_prompt: options.HiresNegative = None,
    hires_steps: Annotated[int | None, Option(metavar="N", help="Of the second pass. Default: --steps.")] = None,
    hires_strength: Annotated[
        float | None,
        Option(metavar="X", help="How much the second pass may change. Default for SD: 0.7, or 0.4 for -i and tiles."),
    ] = None,
    hires_upscaler: options.HiresUpscaler = None,
    hires_sampler: options.HiresSampler = None,
    hires_scheduler: Annotated[str | None, Option(metavar="NAME", help="Default: the first pass's.")] = None,
    image: options.Image = None,
    resize_mode: Annotated[
        str | None,
        Option(metavar="NAME", help="How it gets other proportions: crop, stretch or extend. Default: crop."),
    ] = None,
    strength: Annotated[
        float | None, Option(metavar="X", help="How much of the picture may change, from 0 to 1. Default: 0.75.")
    ] = None,
    mask: options.Mask = None,
    invert_mask: Annotated[bool, Option("--invert-mask/--no-invert-mask", help="Repaint where it is black.")] = False,
    mask_blur: Annotated[
        int | None, Option(metavar="PIXELS", help="Soften its edge outward. Default: 0, or 4 with --only-masked.")
    ] = None,
    masked_content: Annotated[
        str | None,
        Option(metavar="NAME", help="What repainting starts from: original, or fill for the colours around."),
    ] = None,
    only_masked: options.OnlyMasked = False,
    mask_padding: Annotated[
        int | None, Option(metavar="PIXELS", help="What --only-masked sees around the mask. Default: 32.")
    ] = None,
    outpaint: options.Outpaint = None,
    tile_size: options.TileSize = None,
    tile_overlap: Annotated[int | None, Option(metavar="PIXELS", help="Default: an eighth of a tile.")] = None,
    reference: options.Reference = None,
    loras: options.Loras = None,
    lora_dir: Annotated[
        list[str] | None,
        Option(metavar="DIR", help="Where <lora:name:weight> is looked for. Default: found from the model's folder."),
    ] = None,
    embedding_dir: Annotated[
        list[str] | None, Option(metavar="DIR", help="Embeddings here are used where a prompt has their file's name.")
    ] = None,
    control: options.Control = None,
    control_weight: Annotated[
        list[float] | None, Option(metavar="X", help="Once for all ControlNets, or once for each. Default: 1.")
    ] = None,
    control_start: Annotated[
        list[float] | None, Option(metavar="X", help="The share of the steps at which it starts. Default: 0.")
    ] = None,
    control_end: Annotated[list[float] | None, Option(metavar="X", help="And at which it ends. Default: 1.")] = None,
    control_preprocessor: Annotated[
        list[str] | None, Option(metavar="NAME", help="none, canny, or canny:LOW:HIGH. Default: none.")
    ] = None,
    control_type: options.ControlType = None,
    control_mode: Annotated[
        list[str] | None, Option(metavar="NAME", help="balanced, or which is more important: prompt or controlnet.")
    ] = None,
    ip_adapter: options.IPAdapter = None,
    ip_adapter_weight: Annotated[
        list[float] | None, Option(metavar="X", help="Once for all IP-Adapters, or once for each. Default: 1.")
    ] = None,
    ip_adapter_start: Annotated[
        list[float] | None, Option(metavar="X", help="The share of the steps at which it starts. Default: 0.")
    ] = None,
    ip_adapter_end: Annotated[list[float] | None, Option(metavar="X", help="And at which it ends. Default: 1.")] = None,
    image_encoder: options.ImageEncoders = None,
    refiner: options.Refiner = None,
    refiner_switch: Annotated[
        float | None, Option(metavar="X", help="When it takes over, as a share of the timesteps. Default: 0.8.")
    ] = None,
    taesd: options.Taesd = None,
    prompt_list: Annotated[
        str | None, Option("--prompts", metavar="FILE", help="In place of PROMPT: a text file with one to a line.")
    ] = None,
    repeated: Annotated[
        str | None, Option("--from", metavar="FILE", help="Take the prompt and settings from a picture. Flags win.")
    ] = None,
    control_image: Annotated[
        list[str] | None, Option(metavar="FILE", help="With --from: the picture for each recorded ControlNet.")
    ] = None,
    ip_adapter_image: Annotated[
        list[str] | None, Option(metavar="FILE", help="With --from: each picture of the recorded IP-Adapters.")
    ] = None,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="With --from: do without what is not found, or not supported.")
    ] = False,
    vae: options.Vae = None,
    text_encoders: options.TextEncoders = None,
    prediction: options.Prediction = None,
    variant: options.Variant = None,
    engine: options.Engine = None,
    strict: Annotated[bool, Option("--strict", help="Fail before the first step if a pass has no engine.")] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    attention: options.Attention = "auto",
    block_type: options.Type = None,
    conv: options.Conv = "auto",
    threads: options.Threads = None,
    max_memory: options.MaxMemory = None,
    as_json: options.Json = False,
) -> None:
    """Make pictures from a prompt, and print their paths."""
    from impasto.cli.outputs import Outputs
    from impasto.cli.progress import Display
    from impasto.cli.prompt_list import checked_prompts, read_prompts
    from impasto.cli.repeat import for_model, plan_repeat, read_recipe

    if prompt is not None and prompt_list is not None:
        context.fail("Give either PROMPT or --prompts, not both")
    recipe = None if repeated is None else read_recipe(repeated)
    listed = None if prompt_list is None else read_prompts(prompt_list)
    prompts = list(listed.values()) if listed else [_prompt(context, prompt, recipe)]
    _require_weights(model, models)
    with Display() as display:
        outputs = Outputs(output, prompts[0], display, announce=not as_json)
        repeat = plan_repeat(recipe, _written(context), display) if recipe else None
        settings = _job_settings(context, recipe, repeat)
        pipeline = _load(
            repeat,
            model=model,
            device=device,
            precision=precision,
            attention=attention,
            vae=vae,
            text_encoders=text_encoders,
            prediction=prediction,
            variant=variant,
            threads=threads,
            conv=conv,
            max_memory=max_memory,
            type=block_type,
            lora_dir=lora_dir or None,
            embedding_dir=embedding_dir or None,
            models=models,
        )
        with pipeline, outputs:
            if embedding_dir and not (architecture := pipeline.model.architecture).embedding_widths:
                raise RequestError(f"{architecture.title} takes no embeddings. Drop --embedding-dir.")
            if recipe:
                recipe = recipe.spelled_for(pipeline.model.architecture.syntax)
                prompts = prompts if listed else [_prompt(context, prompt, recipe)]
                settings = for_model(settings, recipe, pipeline.model, _written(context))
                if "attention" in settings and not pipeline.can_attend(settings["attention"]):
                    del settings["attention"]  # a note says so, as for a precision that the device lacks
            prompts = checked_prompts(listed, pipeline, settings, display) if listed else prompts
            seeds, passes = _run_jobs(pipeline, prompts, settings, recipe, outputs)
    if as_json:
        console.emit({**_json_fields(pipeline, outputs, seeds, passes), "notes": display.notes})
    else:
        console.note(_summary(pipeline, seeds, passes))


def _prompt(context: Context, prompt: str | None, recipe: "Recipe | None") -> str:
    """PROMPT, or else the prompt of the picture given with --from."""
    if prompt is not None:
        return prompt
    if recipe:
        return recipe.prompt
    context.fail("Missing argument 'PROMPT'")


def _job_settings(context: Context, recipe: "Recipe | None", repeat: "Repeat | None") -> dict[str, Any]:
    """The keywords for `Pipeline.generate`. The command's parameters have the names of `Request`'s fields."""
    from impasto.cli.controls import given_adapters, given_controls
    from impasto.cli.loras import given_loras
    from impasto.pipeline.png_text.restore import control_settings
    from impasto.pipeline.request import HIRES_SIZES, Request

    written, names = _written(context), {field.name for field in fields(Request)} - {"prompt"}
    if "control_image" in written and not repeat:
        raise RequestError("--control-image is for a ControlNet that --from finds. Write --control MODEL IMAGE.")
    if "ip_adapter_image" in written and not repeat:
        raise RequestError("--ip-adapter-image is for an adapter that --from finds. Write --ip-adapter MODEL IMAGE.")
    settings = {
        name: value for name, value in {**(repeat.settings if repeat else {}), **written}.items() if name in names
    }
    params = {**context.params, **(repeat.units if repeat else {})}
    units, adapters = (recipe.units, recipe.adapters) if recipe else ({}, {})
    settings["control"] = given_controls(params, list(map(control_settings, units.values())))
    settings["ip_adapter"] = given_adapters(params, list(map(control_settings, adapters.values())))
    settings["loras"] = given_loras(context.params["loras"] or ())
    if not settings.keys() & HIRES_SIZES and (unused := sorted(written.keys() & {"hires_strength", "hires_upscaler"})):
        raise RequestError(
            f"--{unused[0].replace('_', '-')} was given without a hires scale. Add one, such as --hires-scale 2."
        )
    return settings


def _written(context: Context) -> dict[str, Any]:
    """The flags that are written on the command line, even if at their default values, by their keywords."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    names = (name for name, source in sources.items() if source and source.name != "DEFAULT")
    return {"type" if name == "block_type" else name: context.params[name] for name in names}


def _load(repeat: "Repeat | None", **options: Any) -> "BatchPipeline":
    """Load the pipeline, with the options of the picture that is repeated where no flag was written."""
    from impasto.pipeline.batching import BatchPipeline

    if repeat is None:
        return BatchPipeline.load(**options)
    try:
        pipeline = BatchPipeline.load(**{**options, **repeat.options})
    except DeviceError:
        if "precision" not in repeat.options:
            raise
        # This device may lack the recorded precision. Its own is then the closest, and a note says so.
        pipeline = BatchPipeline.load(**{**options, **repeat.options, "precision": options["precision"]})
    if "precision" in repeat.options and not repeat.exact:
        pipeline.prefer_auto_precision()
    return pipeline


def _require_weights(model: str | None, models: str | None) -> None:
    """Refuse an architecture's name, which other commands take for -m."""
    from impasto.pipeline.model import is_architecture_name

    if is_architecture_name(model, models):
        raise ModelError(f"{model} names an architecture, which has no weights. Pass a checkpoint with -m.")


def _run_jobs(
    pipeline: "BatchPipeline",
    prompts: Sequence[str],
    settings: dict[str, Any],
    recipe: "Recipe | None",
    outputs: "Outputs",
) -> tuple[list[int], list["PassReport"]]:
    """Run one job for each prompt, and return the seeds and the passes of them all."""
    from impasto.pipeline.events import Note
    from impasto.pipeline.png_text.compare import differences

    seeds: list[int] = []
    passes: list[PassReport] = []
    for prompt in prompts:
        outputs.name_after(prompt)
        result = pipeline.generate(prompt, on_event=outputs, keep_images=False, **settings)
        seeds += result.seeds
        passes += result.passes
        for text in differences(recipe, recipe.parse(result.parameters[0])) if recipe else ():
            outputs(Note(text))
    return seeds, passes


def _json_fields(
    pipeline: "BatchPipeline", outputs: "Outputs", seeds: Sequence[int], passes: Sequence["PassReport"]
) -> dict[str, Any]:
    return {
        "images": [str(path.absolute()) for path in outputs.paths],
        "seeds": seeds,
        "passes": [asdict(each) for each in passes],
        "device": pipeline.device,
        "precision": pipeline.precision,
    }


def _summary(pipeline: "BatchPipeline", seeds: Sequence[int], passes: Sequence["PassReport"]) -> str:
    seconds = sum(each.seconds for each in passes)
    return (
        f"Sampled {console.counted(len(seeds), 'image')} in {seconds:.2f} s on {pipeline.device} "
        f"({pipeline.precision}), from seed {seeds[0]}."
    )
