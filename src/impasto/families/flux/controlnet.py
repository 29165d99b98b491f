"""FLUX.1's ControlNets, in diffusers' names."""

from dataclasses import replace

from impasto.families.base import Architecture
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import by_last_layer, unstacked
from impasto.families.common.outline import Outline
from impasto.families.common.validate import Network, UnusableError, checked, require_known, require_within, shapes_of
from impasto.families.flux.flux1 import Flux1
from impasto.models.flux_controlnet import MODE_TABLE, FluxControlConfig, flux_controlnet

# A union one's kinds of hint, in its own order.
FLUX_TASKS = ("canny", "tile", "depth", "blur", "pose", "gray", "low-quality")
_LAST_TEXT = r"transformer_blocks\.\d+\.(ff_context|attn\.to_add_out)\..*"  # with no single blocks, nothing reads it


def read_flux_controlnet(found: Named, architecture: Architecture) -> Network[FluxControlConfig]:
    if not isinstance(architecture, Flux1):
        raise UnusableError(
            f"this ControlNet does not fit: it is for FLUX.1, and the model is {architecture.title}. "
            "Use one made for the model's architecture."
        )
    model, outline = architecture.config, Outline("ControlNet", by_last_layer(found, Flux1.diffusers_layers))
    sizes = outline.outputs("img_in"), outline.inputs("txt_in"), outline.inputs("controlnet_x_embedder")
    if sizes != (needed := (model.width, model.context_width, model.out_channels)):
        raise UnusableError(
            f"this ControlNet does not fit: its width, prompt and hint have {sizes} channels where the model has "
            f"{needed}. Use one made for the model's architecture, and not for inpainting."
        )
    own = replace(
        model,
        in_channels=model.out_channels,
        double_blocks=outline.count("double_blocks"),
        single_blocks=outline.count("single_blocks"),
        embeds_guidance=outline.has("guidance_in.in_layer"),
    )
    require_within("double blocks in the ControlNet", own.double_blocks, model.double_blocks)
    require_within("single blocks in the ControlNet", own.single_blocks or 1, model.single_blocks)
    config = FluxControlConfig(own, outline.outputs(MODE_TABLE.removesuffix(".weight")) if MODE_TABLE in found else 0)
    shapes = dict(shapes_of(flux_controlnet(config, 1, 1, 1)))
    if config.tasks:
        shapes[MODE_TABLE] = (config.tasks, own.width)
    tensors = unstacked(found, Flux1.diffusers_layers, shapes)
    require_known("ControlNet", tensors, shapes, _LAST_TEXT)
    return Network(config, checked("ControlNet", shapes, tensors))
