"""Run any TensorRT engine that has several optimisation profiles. `Runner` is public; the submodules are private."""

from impasto.tensorrt.runner import Runner

__all__ = ["Runner"]
