"""One call of any family's transformer on random inputs: by diffusers, and by Impasto as a job plans and runs it."""

import diffusers
import numpy as np
import torch
from diffusers.modular_pipelines.flux3.before_denoise import _prepare_image_ids
from torch.nn.functional import pixel_unshuffle

from impasto.families.base import DENOISER
from impasto.families.text import Encoding
from impasto.models.transformer import REFERENCE_TOKENS
from impasto.pipeline.conditioning.reference import ReferenceWiring
from impasto.pipeline.stages import DenoiserCall, DenoiserStage
from impasto.runtime.executor import Executor
from impasto.runtime.part_runner import PartRunner
from impasto.runtime.planner import Planner
from impasto.runtime.stage import PartId
from support.pipelines import exact_float32
from support.transformers import TransformerCall, diffusers_inputs, velocity

TARGET = 250.0  # the timestep at which the step ends
_ANIMA_QUERIES = 40  # T5's tokens
_QWEN_21_LABEL = 8  # the tokens before the first reference: three of the turn, four of "<image1>", and a mark


class StagedCall(TransformerCall):
    """With `edits`, there is a reference picture of the latent's size.

    The timesteps and the guidance are exact in bfloat16, to which diffusers rounds them.
    """

    def __init__(self, name, architecture, side, text_tokens, *, edits=False):
        cells = side // architecture.vae.scale
        super().__init__(name, architecture, cells, cells, text_tokens, timestep=500.0, guidance=4.0)
        self.size, self.grid, draw = (side, side), architecture.grid((side, side)), np.random.default_rng(1)
        self.reference = draw.standard_normal(self.latent.shape, np.float32) if edits else None
        if name == "anima":
            self.pooled = draw.integers(0, 32000, _ANIMA_QUERIES).astype(np.float32)

    def diffusers_inputs(self, module):
        like = {"device": module.device, "dtype": module.dtype}
        latent, context, pooled = (
            torch.from_numpy(each).to(**like) for each in (self.latent, self.context[None], self.pooled[None])
        )
        pictures = [latent] if self.reference is None else [latent, torch.from_numpy(self.reference).to(**like)]
        pictures = [each.permute(0, 3, 1, 2) for each in pictures]
        if (own := _INPUTS.get(self.architecture.family)) is None:
            return diffusers_inputs(self.name, pictures[0], context, pooled, self.timestep, self.guidance)
        time = torch.full((1,), self.timestep / 1000, device=module.device)
        return {"encoder_hidden_states": context, "timestep": time} | own(self, module, context, *pictures)

    def by_diffusers(self, module):
        with exact_float32():
            (output,) = module(**self.diffusers_inputs(module), return_dict=False)
        family, (height, width), tokens = self.architecture.family, self.latent.shape[1:3], np.prod(self.grid)
        if family in ("sd35", "anima"):
            output = output.view(1, -1, height, width).permute(0, 2, 3, 1)
        elif family == "qwen-image-2.1":
            output = output[:, -tokens:].view(self.latent.shape)
        else:
            output = velocity(self.name, output if family == "z-image" else output[:, :tokens], height, width)
        return output.float().cpu().numpy()

    def conditioning(self, tensors=None):
        """`tensors` are the transformer's, for the families whose tables the host reads."""
        encodings, architecture = [Encoding(self.context, self.pooled)], self.architecture
        if architecture.family == "sd35":  # CLIP's rows are among those of the context already
            encodings = [Encoding(self.context[:0], self.pooled), Encoding(self.context, self.pooled[:0])]
        rows = dict(architecture.conditioning(encodings, self.size, self.guidance, negative=False))
        rows |= architecture.table_inputs(tensors, encodings, self.size) if tensors else {}
        if self.reference is not None:
            rows[REFERENCE_TOKENS] = architecture.pack(self.reference)[0]
            rows |= architecture.reference_tables(len(self.context), self.size, [self.size])
        return rows

    def stage(self, precision, **options):
        """`options` are further fields of the stage."""
        call = DenoiserCall(len(self.conditioning()["context"]), False)
        wirings = () if self.reference is None else (ReferenceWiring((self.architecture.tokens_in(self.size),)),)
        return DenoiserStage(
            self.architecture, precision, 1, *self.latent.shape[1:3], (call,), wirings=wirings, **options
        )

    def run(self, executor, stage):
        """The prediction of a stage that is prepared."""
        backend, architecture, bound = executor.backend, self.architecture, executor[stage]
        times = {**architecture.timestep_inputs([self.timestep]), **architecture.target_inputs([TARGET])}
        runner = PartRunner(backend, bound, PartId(DENOISER), 1, times)
        runner.condition([[self.conditioning(executor.tensors[DENOISER])]])
        runner.run(backend.upload(architecture.pack(self.latent)), 0)
        prediction = backend.download(bound.program.read(runner.outputs["prediction"]))
        return architecture.unpack(prediction, *self.latent.shape[1:3])

    def by_impasto(self, backend, tensors, precision, **options):
        executor, stage = Executor(Planner(backend), {DENOISER: tensors}), self.stage(precision, **options)
        with backend.active():
            executor.prepare([stage])
            prediction = self.run(executor, stage)
            executor.release_all()
        return prediction


def _packed(latent):
    return pixel_unshuffle(latent, 2).flatten(2).transpose(1, 2)


def _qwen_image(call, module, context, *pictures):
    tokens = torch.cat([_packed(each) for each in pictures], 1)
    return {"hidden_states": tokens, "img_shapes": [[(1, *call.grid)] * len(pictures)]}


def _qwen_image_21(call, module, context, *pictures):
    """The encoder gives a row for each four of a picture's tokens. The picture itself comes last."""
    tokens = torch.cat([each.flatten(2).transpose(1, 2) for each in pictures[::-1]], 1)
    slots, marks = [True] * int(np.prod(call.grid) // 4), [False] * context.shape[1]
    if pictures[1:]:
        marks[_QWEN_21_LABEL:_QWEN_21_LABEL] = slots
        before, after = context.tensor_split([_QWEN_21_LABEL], 1)
        context = torch.cat([before, context.new_zeros(1, len(slots), context.shape[2]), after], 1)
    return {
        "hidden_states": tokens,
        "encoder_hidden_states": context,
        "img_shapes": [[(1, *call.grid)] * len(pictures)],
        "img_mask": torch.tensor([marks + slots], device=module.device),
    }


def _krea2(call, module, context, latent):
    return {
        "hidden_states": _packed(latent),
        "encoder_hidden_states": context.unflatten(2, (module.config.num_text_layers, -1)),
        "position_ids": diffusers.Krea2Pipeline.prepare_position_ids(context.shape[1], *call.grid, module.device),
    }


def _flux3(call, module, context, latent, reference=None):
    inputs = {
        "hidden_states": _packed(latent),
        "img_ids": _prepare_image_ids(*call.grid, 0.5),
        "txt_ids": diffusers.Flux2KleinPipeline._prepare_text_ids(context)[0],
        "target_timestep": torch.full((1,), TARGET / 1000),
    }
    if reference is not None:
        inputs["image_cond_hidden_states"] = _packed(reference)
        inputs["image_cond_ids"] = _prepare_image_ids(*call.grid, 0.5, -1)
    return {name: tensor.to(module.device) for name, tensor in inputs.items()}


def _chroma(call, module, context, latent):
    inputs = diffusers_inputs("flux1", latent, context, None, call.timestep)
    return {name: inputs[name] for name in ("hidden_states", "img_ids", "txt_ids")}


def _sd35(call, module, context, latent):
    return {
        "hidden_states": latent,
        "pooled_projections": torch.from_numpy(call.pooled[None]).to(latent),
        "timestep": torch.full((1,), call.timestep, device=module.device),
    }


def _anima(call, module, context, latent):
    queries = torch.from_numpy(call.pooled[None]).long().to(module.device)
    return {
        "hidden_states": latent[:, :, None],
        "encoder_hidden_states": module.llm_adapter(context, queries),
        "padding_mask": latent.new_zeros(1, 1, *call.size),
    }


_INPUTS = {"qwen-image": _qwen_image, "qwen-image-2.1": _qwen_image_21, "krea2": _krea2, "flux3": _flux3}
_INPUTS |= {"chroma": _chroma, "sd35": _sd35, "anima": _anima}
