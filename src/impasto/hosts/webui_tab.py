# mypy: disable-error-code="import-not-found"
"""The tab of A1111 and Forge. It uses only what their gradio 3 and 4 spell alike."""

from functools import partial
from typing import Any

import gradio as gr
from modules import call_queue, devices, sd_models, shared

from impasto.engines.presets import PRESETS
from impasto.hosts import engine_actions
from impasto.hosts.adapter import device_options
from impasto.hosts.forks import compute_dtype_of
from impasto.pipeline.devices import DeviceOptions


def make_tab() -> Any:
    rows, labels, problems = engine_actions.listing()
    with gr.Blocks(analytics_enabled=False) as tab:
        gr.Markdown("An engine makes a range of sizes faster, for every checkpoint and LoRA of one architecture.")
        checkpoints = gr.Dropdown(list(sd_models.checkpoints_list), label="Checkpoints", multiselect=True)
        presets = gr.CheckboxGroup(list(PRESETS), label="Presets")
        specs = gr.Textbox(label="Other profiles, one a line", lines=2, placeholder="size=512:768:1024,batch=1:1:4")
        build = gr.Button("Build", variant="primary", elem_id="impasto_build")
        outcome = gr.Textbox(problems, label="Outcome", lines=3, interactive=False, elem_id="impasto_outcome")
        table = gr.Dataframe(
            rows or None, headers=list(engine_actions.COLUMNS), interactive=False, elem_id="impasto_table"
        )
        with gr.Row():
            chosen = gr.Dropdown(labels, label="Engine", scale=4)
            actions = {action: gr.Button(action) for action in ("Pin", "Unpin", "Remove")}
            refresh = gr.Button("Refresh")
        for field in (checkpoints, presets, specs, outcome, chosen):
            field.do_not_save_to_config = True

        outputs = [outcome, table, chosen, checkpoints]
        build.click(_build, [checkpoints, presets, specs], outputs)
        for action, button in actions.items():
            button.click(partial(_manage, action), [chosen], outputs)
        refresh.click(partial(_outputs, ""), [], outputs)
        tab.load(partial(_outputs, ""), [], outputs)  # else a reloaded page shows the engines of the host's start
    return tab


def _build(titles: list[str], presets: list[str], specs: str, progress: Any = gr.Progress()) -> list[Any]:  # noqa: B008
    known = sd_models.checkpoints_list
    files = [known[title].filename for title in titles or () if title in known]
    with call_queue.queue_lock:  # a job on the same card would spoil the timings
        outcome = engine_actions.build_engines(
            files, presets or (), specs or "", _options, lambda e: progress(e.done / max(1, e.total), desc=e.task)
        )
    return _outputs(outcome)


def _options() -> DeviceOptions:
    """The device options that jobs will run with. Forge decides on a type for each model."""
    model = shared.sd_model  # A1111 loads it now if it has not yet, and only then sets the type
    patcher = getattr(getattr(model, "forge_objects", None), "unet", None)
    dtype = compute_dtype_of(patcher.model) if patcher else devices.dtype_unet
    return device_options(devices.device, dtype, "auto")


def _manage(action: str, chosen: str | None) -> list[Any]:
    return _outputs(engine_actions.manage(action, chosen))


def _outputs(outcome: str) -> list[Any]:
    """New values for the outcome, the table and the two drop-down lists."""
    rows, labels, problems = engine_actions.listing()
    return [
        f"{outcome}\n{problems}".strip(),
        rows or [[""] * len(engine_actions.COLUMNS)],
        gr.update(choices=labels, value=None),
        gr.update(choices=list(sd_models.checkpoints_list)),
    ]
