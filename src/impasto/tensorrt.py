"""Run any TensorRT engine that has several optimisation profiles. Public, like the names in `impasto.__all__`."""

from impasto.backends.tensorrt.runner import Runner

__all__ = ["Runner"]
