"""From the configs of diffusers and transformers to ours. An option that would change the result is never ignored."""

from dataclasses import replace

from impasto.families.common.json_config import SILU_NAMES, JsonConfig
from impasto.families.common.validate import MAX_BLOCKS, MAX_LAYERS, MAX_LEVELS
from impasto.families.training import PREDICTION_NAMES, Prediction, Training
from impasto.models.config import ControlNetConfig, Level, UNetConfig

_UNET_FIXED = {
    "_class_name": "UNet2DConditionModel",
    "attention_type": "default",
    "center_input_sample": False,
    "class_embed_type": None,
    "class_embeddings_concat": False,
    "conv_in_kernel": 3,
    "conv_out_kernel": 3,
    "cross_attention_norm": None,
    "downsample_padding": 1,
    "dual_cross_attention": False,
    "encoder_hid_dim": None,
    "encoder_hid_dim_type": None,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "mid_block_only_cross_attention": False,
    "mid_block_scale_factor": 1,
    "num_attention_heads": None,  # diffusers refuses it too
    "num_class_embeds": None,
    "only_cross_attention": False,
    "resnet_out_scale_factor": 1,
    "resnet_skip_time_act": False,
    "resnet_time_scale_shift": "default",
    "time_embedding_act_fn": None,
    "time_embedding_type": "positional",
    "timestep_post_act": None,
}
_CONTROLNET_FIXED = {
    key: value for key, value in _UNET_FIXED.items() if key not in ("_class_name", "num_attention_heads")
}
_SCHEDULER_FIXED = {"trained_betas": None, "snr_shift_scale": 1, "timestep_type": "discrete"}
_FLOW_FIXED = {
    "use_dynamic_shifting": False,
    "shift_terminal": None,
    "invert_sigmas": False,
    "num_train_timesteps": 1000,
}


def unet_config(settings: JsonConfig) -> UNetConfig:
    settings.require(_UNET_FIXED)
    settings.choice("act_fn", "silu", SILU_NAMES)
    channels = settings.counts("block_out_channels", [320, 640, 1280, 1280], MAX_LEVELS)
    count = len(channels)

    def per_level(key: str, default: int, limit: int = 1 << 20) -> list[int]:
        return [settings.as_count(key, n, limit) for n in settings.spread(key, settings.get(key, default), count)]

    def depths(side: str, key: str, layers: list[object], blocks: list[int]) -> list[tuple[int, ...]]:
        """Transformer layers after each residual block of each level, in the order that the levels run."""
        plain, crossed = f"{side}Block2D", f"CrossAttn{side}Block2D"
        default = [crossed, crossed, crossed, plain][:: 1 if side == "Down" else -1]
        types = settings.get(types_key := f"{side.lower()}_block_types", default)
        if not isinstance(types, list) or len(types) != count or any(kind not in (plain, crossed) for kind in types):
            raise settings.refusal(types_key)
        return [
            (0,) * size
            if kind == plain
            else tuple(settings.as_count(key, n, MAX_LAYERS) for n in settings.spread(key, given, size))
            for kind, given, size in zip(types, layers, blocks, strict=True)
        ]

    blocks = per_level("layers_per_block", 2, MAX_BLOCKS)
    key, reverse_key = "transformer_layers_per_block", "reverse_transformer_layers_per_block"
    layers = settings.spread(key, settings.get(key, 1), count)
    reverse = settings.spread(reverse_key, settings.get(reverse_key, layers[::-1]), count)
    down = depths("Down", key, layers, blocks)
    up = depths("Up", reverse_key, reverse, [size + 1 for size in reversed(blocks)])[::-1]

    middle: tuple[int, ...]
    match settings.values.get("mid_block_type", "UNetMidBlock2DCrossAttn"):  # here null does not mean the default
        case None:
            middle = ()
        case "UNetMidBlock2D":
            middle = (0,)
        case "UNetMidBlock2DCrossAttn":
            middle = (settings.as_count(key, settings.spread(key, layers[-1], 1)[0], MAX_LAYERS), 0)
        case _:
            raise settings.refusal("mid_block_type")

    if len(set(context := per_level("cross_attention_dim", 1280))) > 1:
        raise settings.refusal("cross_attention_dim")
    added = settings.choice("addition_embed_type", None, (None, "text_time"))
    heads = per_level("attention_head_dim", 8)  # despite its name, the count of heads
    return UNetConfig(
        tuple(map(Level, channels, heads, down, up)),
        middle,
        context_width=context[0],
        time_width=settings.count("time_embedding_dim", 4 * channels[0]),
        in_channels=settings.count("in_channels", 4),
        out_channels=settings.count("out_channels", 4),
        groups=settings.count("norm_num_groups", 32),
        eps=settings.number("norm_eps", 1e-5),
        added_width=settings.count("projection_class_embeddings_input_dim", 0) if added else 0,
        size_width=settings.count("addition_time_embed_dim", 0) if added else 0,
        guidance_width=settings.count("time_cond_proj_dim", 0),
    )


def controlnet_config(settings: JsonConfig, inferred: ControlNetConfig) -> ControlNetConfig:
    """Adds what a folder says and the tensors do not."""
    settings.choice("_class_name", "ControlNetModel", ("ControlNetModel", "ControlNetUnionModel"))
    settings.require(_CONTROLNET_FIXED)
    settings.choice("act_fn", "silu", SILU_NAMES)
    encoder = inferred.encoder
    key = "num_attention_heads" if settings.get("num_attention_heads") else "attention_head_dim"
    heads = settings.spread(key, settings.get(key, [level.heads for level in encoder.levels]), len(encoder.levels))
    levels = (replace(level, heads=settings.as_count(key, n)) for level, n in zip(encoder.levels, heads, strict=True))
    groups, eps = settings.count("norm_num_groups", encoder.groups), settings.number("norm_eps", encoder.eps)
    return replace(
        inferred,
        encoder=replace(encoder, levels=tuple(levels), groups=groups, eps=eps),
        bgr=settings.choice("controlnet_conditioning_channel_order", "rgb", ("rgb", "bgr")) == "bgr",
    )


def noise_schedule(settings: JsonConfig, prediction: Prediction | None = None) -> Training:
    """The parts of a scheduler's config that describe the training. The rest describe a sampler, which users choose."""
    if (scheduler := str(settings.get("_class_name"))).startswith("EDM"):
        raise settings.refusal("_class_name")
    if scheduler.startswith("FlowMatch") or settings.get("use_flow_sigmas"):
        settings.require(_FLOW_FIXED)
        return Training(
            "flow", shift=settings.number("shift" if scheduler.startswith("FlowMatch") else "flow_shift", 1)
        )
    settings.require(_SCHEDULER_FIXED)
    predicted = prediction or PREDICTION_NAMES[settings.choice("prediction_type", "epsilon", PREDICTION_NAMES)]
    usual = Training()
    if (steps := settings.count("num_train_timesteps", usual.train_steps)) < 2:
        raise settings.refusal("num_train_timesteps")
    return Training(
        prediction=predicted,
        zero_terminal_snr=bool(settings.choice("rescale_betas_zero_snr", False, (False, True))),
        beta_schedule=settings.choice(
            "beta_schedule", usual.beta_schedule, ("scaled_linear", "linear", "squaredcos_cap_v2")
        ),
        beta_start=settings.number("beta_start", usual.beta_start, below=1),
        beta_end=settings.number("beta_end", usual.beta_end, below=1),
        train_steps=steps,
    )
