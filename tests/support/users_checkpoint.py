"""Any checkpoint, as diffusers itself loads it."""

from pathlib import Path

import diffusers
import torch

from support.oracles import clip_tokenizer


def oracle_for(path, *, xl=False, config=None):
    """In float32. For a single file, diffusers takes the configs from `config`, or else from the hub."""
    kind = diffusers.StableDiffusionXLPipeline if xl else diffusers.StableDiffusionPipeline
    options = {"add_watermarker": False} if xl else {"safety_checker": None, "requires_safety_checker": False}
    if Path(path).is_file():
        oracle = kind.from_single_file(str(path), config=config and str(config), dtype=torch.float32, **options)
    else:
        if not (Path(path) / "tokenizer").is_dir():  # the demo model has none
            options |= {"tokenizer": clip_tokenizer(), "feature_extractor": None}
        oracle = kind.from_pretrained(path, dtype=torch.float32, **options)
    oracle.set_progress_bar_config(disable=True)
    return oracle
