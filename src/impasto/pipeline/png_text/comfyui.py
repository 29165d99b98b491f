"""Spells the graph that ComfyUI keeps in a picture as A1111's parameters, as far as it is made of the plain nodes."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from impasto.errors import RequestError
from impasto.families.training import ShiftLine
from impasto.pipeline.png_text.syntax import OWN_SHIFT, REFERENCES_FIELD, format_parameters
from impasto.sampling.samplers import find_sampler
from impasto.sampling.schedules import schedule_label
from impasto.text.lora_tags import format_tag

_MOST_NODES = 10_000
_SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
# These change nothing that the parameters do not already say.
_PLAIN = re.compile(
    r"(Save|Preview)\w+|VAE(De|En)code(Tiled)?|KSamplerSelect|RandomNoise|Basic(Scheduler|Guider)|CFGGuider|"
    r"Primitive\w+|LoadImage(Mask)?|ConditioningZeroOut|Flux2Scheduler|FluxKontextImageScale|GetImageSize"
)
_LATENT_UPSCALERS = {"bilinear": "Latent", "nearest-exact": "Latent (nearest-exact)", "bicubic": "Latent (bicubic)"}


class _Node(NamedTuple):
    name: str
    kind: str
    inputs: dict[str, Any]


class _Graph:
    """The nodes that lead to the picture. Those that are asked about count as understood."""

    def __init__(self, nodes: dict[str, Any]) -> None:
        self._nodes = {name: _Node(name, node["class_type"], dict(node["inputs"])) for name, node in nodes.items()}
        self.understood: set[str] = set()
        saving = [node for node in self._nodes.values() if node.kind.startswith("Save")]
        ends = saving or [node for node in self._nodes.values() if node.kind in _SAMPLERS]
        # A graph that saves several pictures does not say which one this is, so the most finished is taken.
        self.used = max((list(self.upstream(node)) for node in ends[:64]), key=len)

    def source(self, node: _Node, socket: str) -> _Node | None:
        link = node.inputs.get(socket)
        return self._nodes.get(str(link[0])) if isinstance(link, list) and link else None

    def upstream(self, start: _Node | None, *sockets: str) -> Iterator[_Node]:
        """A node and all that feeds it, the nearest first. With `sockets`, only inputs of those names are followed."""
        waiting, seen = [start] if start else [], {start and start.name}
        for node in waiting:
            yield node
            for socket in sockets or node.inputs:
                if (source := self.source(node, socket)) and source.name not in seen:
                    seen.add(source.name)
                    waiting.append(source)

    def all(self, pattern: str, start: _Node | None, *sockets: str) -> list[_Node]:
        found = [node for node in self.upstream(start, *sockets) if re.fullmatch(pattern, node.kind)]
        self.understood |= {node.name for node in found}
        return found

    def first(self, pattern: str, start: _Node | None, *sockets: str) -> _Node | None:
        found = next((node for node in self.upstream(start, *sockets) if re.fullmatch(pattern, node.kind)), None)
        self.understood |= {found.name} if found else set()
        return found

    def value(self, node: _Node | None, *names: str) -> Any:
        """The first of these inputs that the node has, also where a primitive node supplies it."""
        for name in names if node else ():
            assert node
            if (source := self.source(node, name)) and source.kind.startswith("Primitive"):
                return self.literal(source.inputs.get("value"))
            if name in node.inputs:
                return self.literal(node.inputs[name])
        return None

    @staticmethod
    def literal(value: object) -> Any:
        return value if isinstance(value, str | int | float) else None

    def setting(self, sampler: _Node, *names: str) -> Any:
        """One of a sampler's settings. The custom samplers take theirs from helper nodes."""
        helpers = self.upstream(sampler, "noise", "guider", "sampler", "sigmas")
        return next((value for node in helpers if (value := self.value(node, *names)) is not None), None)


def graph_parameters(text: str) -> str | None:
    """The parameters that a graph stands for. None if the text is no graph, or its prompt cannot be told."""
    if not text.lstrip().startswith("{"):
        return None
    with suppress(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        if len(nodes := json.loads(text)) <= _MOST_NODES:
            return _parameters(_Graph(nodes))
    return None


def _parameters(graph: _Graph) -> str | None:
    *later, first = (node for node in graph.used if node.kind in _SAMPLERS)
    graph.understood.add(first.name)
    guider = graph.source(first, "guider") or first
    positive = graph.source(guider, "positive") or graph.source(guider, "conditioning")
    prompt, negative = _text(graph, positive, "positive"), _text(graph, graph.source(guider, "negative"), "negative")
    if prompt is None:
        return None
    model = graph.source(guider, "model")
    loader = graph.first("CheckpointLoader(Simple)?|UNETLoader|UnetLoaderGGUF", model, "model")
    clips = graph.first("(Dual|Triple)?CLIPLoader(GGUF)?", first)
    skip = graph.value(graph.first("CLIPSetLastLayer", positive), "stop_at_clip_layer")
    references = graph.all("ReferenceLatent", positive, "conditioning", "positive")
    graph.all("ReferenceLatent", graph.source(guider, "negative"), "conditioning")
    guidance = graph.first("FluxGuidance|CLIPTextEncodeFlux", positive)
    fields = {
        "Steps": graph.setting(first, "steps"),
        "Sampler": _sampler_label(graph.setting(first, "sampler_name")),
        "Schedule type": _schedule_label(graph.setting(first, "scheduler")),
        "CFG scale": 1 if guider.kind == "BasicGuider" else graph.setting(first, "cfg"),
        "Distilled CFG Scale": graph.value(guidance, "guidance"),
        **_training(graph, model),
        "Seed": graph.setting(first, "seed", "noise_seed"),
        **_canvas(graph, first),
        "Model": graph.value(loader, "ckpt_name", "unet_name"),
        "VAE": graph.value(graph.first("VAELoader", graph.used[0]), "vae_name"),
        **{f"Text encoder {n}": graph.value(clips, f"clip_name{n}", *["clip_name"] * (n == 1)) for n in (1, 2, 3)},
        "Clip skip": -skip if skip and skip < -1 else None,
        "RNG": "CPU",
        REFERENCES_FIELD: len(references) or None,
    }
    if references and fields.get("Denoising strength") == 1 and fields.get("Mask blur") is None:
        del fields["Denoising strength"]  # the reference only gives its size to the noise
    if graph.first("Flux2Scheduler", first, "sigmas"):
        fields |= {"Schedule type": schedule_label("simple"), "Shift": OWN_SHIFT}
    if len(later) == 1:
        fields |= _second_pass(graph, later[0], first)
    tags = [_lora_tag(graph, node) for node in reversed(graph.all("LoraLoader(ModelOnly)?", model, "model"))]
    others = (node.kind for node in graph.used if node.name not in graph.understood and not _PLAIN.fullmatch(node.kind))
    fields |= {"ComfyUI nodes": ", ".join(dict.fromkeys(others)) or None, "Version": "ComfyUI"}
    return format_parameters(" ".join([prompt, *tags]), negative or "", fields)


def _training(graph: _Graph, model: _Node | None) -> dict[str, object]:
    """What the user told ComfyUI of how the model was trained."""
    if flow := graph.first("ModelSampling(SD3|AuraFlow)", model, "model"):
        return {"Prediction": "flow", "Shift": graph.value(flow, "shift")}
    if flux := graph.first("ModelSamplingFlux", model, "model"):
        width, height, least, most = (
            graph.value(flux, name) for name in ("width", "height", "base_shift", "max_shift")
        )
        if None in (width, height, least, most):
            return {"Shift": OWN_SHIFT}  # its size comes from another node, which is then the picture's
        return {"Shift": f"{math.exp(ShiftLine(at_few=least, at_many=most).at(width * height // 16**2)):.10g}"}
    told = graph.first("ModelSamplingDiscrete", model, "model")
    kind = graph.value(told, "sampling")
    return {
        "Prediction": {"v_prediction": "v", "lcm": "eps"}.get(kind, kind),
        "Noise Schedule": "Zero Terminal SNR" if graph.value(told, "zsnr") else None,
    }


def _text(graph: _Graph, start: _Node | None, side: str) -> str | None:
    """One side's prompt, as it was typed."""
    path = ("conditioning", "conditioning_1", "conditioning_to", side)
    node = graph.first(r"CLIPTextEncode\w*|ConditioningZeroOut", start, *path)
    text = graph.value(node, "text", "text_g", "t5xxl")
    return text if isinstance(text, str) else None


def _canvas(graph: _Graph, sampler: _Node) -> dict[str, object]:
    latent = graph.source(sampler, "latent_image")
    if empty := graph.first(r"Empty\w*Latent\w*", latent, "samples"):
        sides = graph.value(empty, "width"), graph.value(empty, "height")
        batch = graph.value(empty, "batch_size")  # a batch shares one seed, so only its first picture can be repeated
        return {"Size": "{}x{}".format(*sides) if all(sides) else None, "Batch size": batch if batch != 1 else None}
    masked = graph.first("SetLatentNoiseMask|VAEEncodeForInpaint|InpaintModelConditioning", latent, "samples")
    return {"Denoising strength": graph.setting(sampler, "denoise") or 1, "Mask blur": 0 if masked else None}


def _second_pass(graph: _Graph, second: _Node, first: _Node) -> dict[str, object]:
    """The fields of hires fix, if the second sampler works on an enlarged result of the first."""
    between = (graph.source(second, "latent_image"), "samples", "pixels", "image")
    if not (scaler := graph.first("LatentUpscale(By)?|ImageScale(By)?", *between)):
        return {}
    graph.understood.add(second.name)
    method, network = graph.value(scaler, "upscale_method"), graph.first("ImageUpscaleWithModel", *between)
    upscaler = _LATENT_UPSCALERS.get(method, method) if scaler.kind.startswith("Latent") else method
    if network:
        upscaler = graph.value(graph.first("UpscaleModelLoader", network, "upscale_model"), "model_name")
    fields = {
        "Denoising strength": graph.setting(second, "denoise"),
        "Hires steps": graph.setting(second, "steps"),
        "Hires upscaler": upscaler,
    }
    if not scaler.kind.endswith("By"):
        fields["Hires resize"] = f"{graph.value(scaler, 'width')}x{graph.value(scaler, 'height')}"
    elif not network:  # after a network, the factor applies to a size that the graph does not give
        fields["Hires upscale"] = graph.value(scaler, "scale_by")
    for key, names in {
        "sampler": ["sampler_name"],
        "schedule type": ["scheduler"],
        "CFG Scale": ["cfg"],
        "seed": ["seed", "noise_seed"],
    }.items():
        if (own := graph.setting(second, *names)) != graph.setting(first, *names):
            fields[f"Hires {key}"] = own
    return fields


def _lora_tag(graph: _Graph, node: _Node) -> str:
    name = graph.value(node, "lora_name").replace("\\", "/").rpartition(".")[0]
    return format_tag(name, float(graph.value(node, "strength_clip") or 0), float(graph.value(node, "strength_model")))


def _sampler_label(name: str | None) -> str | None:
    with suppress(RequestError):
        return name and find_sampler(name.removesuffix("_gpu")).label
    return name


def _schedule_label(name: str | None) -> str | None:
    with suppress(RequestError):
        return name and schedule_label(name)
    return name
