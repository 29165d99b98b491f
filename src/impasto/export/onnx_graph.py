"""An ONNX graph as it is put together. Weights are only named here, and read when the file is written."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from impasto._version import __version__
from impasto.graph.values import Precision

Dims = Sequence[int | str]  # a name is a symbolic length, and equal names mean equal lengths

FLOAT32 = np.dtype(np.float32)
DTYPES: dict[Precision, np.dtype[Any]] = {
    "f32": FLOAT32,
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}


class Initialiser(NamedTuple):
    """Where a checkpoint's tensor goes. Its elements keep their order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def element_type(dtype: DTypeLike) -> int:
    dtype = np.dtype(dtype)
    return int(onnx.TensorProto.BFLOAT16 if dtype == DTYPES["bf16"] else helper.np_dtype_to_tensor_dtype(dtype))


class OnnxGraph:
    def __init__(self, name: str, precision: Precision) -> None:
        self.name, self.dtype = name, DTYPES[precision]
        self.inputs: dict[str, Dims] = {}
        self.weights: dict[str, Initialiser] = {}
        self.metadata: dict[str, str] = {}
        self.scope = ""  # what new nodes are named after
        self._graph = onnx.GraphProto(name=name)
        self._uses: Counter[str] = Counter()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def input(self, name: str, dims: Dims, dtype: DTypeLike | None = None) -> str:
        self.inputs[name] = dims
        self._graph.input.append(helper.make_tensor_value_info(name, element_type(dtype or self.dtype), dims))
        return name

    def output(self, name: str, source: str, dims: Dims) -> None:
        self._graph.node.append(helper.make_node("Identity", [source], [name], name))
        self._graph.output.append(helper.make_tensor_value_info(name, element_type(self.dtype), dims))

    def weight(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any] | None = None) -> str:
        slot = Initialiser(shape, self.dtype if dtype is None else dtype)
        assert self.weights.setdefault(name, slot) == slot, name
        return name

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> str:
        array = np.asarray(values).astype(dtype or self.dtype)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = name = f"constant_{len(self._constants)}"
            tensor = onnx.TensorProto(name=name, data_type=element_type(array.dtype), dims=array.shape, raw_data=key[2])
            self._graph.initializer.append(tensor)
        return self._constants[key]

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        stem = f"{self.scope}/{kind}"
        self._uses[stem] += 1
        name = f"{stem}_{self._uses[stem]}"
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def widen(self, x: str) -> str:
        """From the model's type to float32."""
        return x if self.dtype == FLOAT32 else self.node("Cast", x, to=element_type(FLOAT32))

    def narrow(self, x: str) -> str:
        return x if self.dtype == FLOAT32 else self.node("Cast", x, to=element_type(self.dtype))

    def model(self) -> onnx.ModelProto:
        """Without the weights. The operator set is the oldest that will do: 22 gave convolutions bfloat16."""
        opsets = [helper.make_opsetid("", 22 if self.dtype == DTYPES["bf16"] else 17)]
        model = helper.make_model(
            self._graph,
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="impasto",
            producer_version=__version__,
        )
        helper.set_model_props(model, self.metadata)
        return model
