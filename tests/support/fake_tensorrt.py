"""TensorRT for a machine with no card: it computes through ONNX Runtime, in host memory, and is strict about the rules.

It stands in for the bindings, and not for Impasto's wrapper, so the wrapper runs too. Every name, and every call's
arguments, is first checked against the installed TensorRT-RTX, whose enumerations and base classes are the real ones.
"""

import ctypes
import json
import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from impasto.tensorrt import card, library
from support.onnx_models import session

real = pytest.importorskip("tensorrt_rtx_bindings")

_TYPES = {1: real.DataType.FLOAT, 10: real.DataType.HALF, 7: real.DataType.INT64}
_ANNOTATED = {
    "str": str,
    "int": int,
    "SupportsInt": int,
    "Buffer": (bytes, memoryview),
    "Dims": (tuple, list),
    "tuple": tuple,
    "list": list,
}


def _fits(annotation, argument):
    kind = re.split("[.:]", annotation)[-1]
    if isinstance(argument, Checked):
        return type(argument).__name__ == kind
    return isinstance(argument, _ANNOTATED.get(kind) or getattr(real, kind, ()))


def check_call(function, arguments):
    """The type that it returns. pybind11 writes each overload's signature in the docstring."""
    signatures = re.findall(r"^(?:\d+\. )?\w+\(self: [\w.]+(.*)\) -> (.*)", function.__doc__, re.MULTILINE)
    for signature, returned in signatures:
        parameters = re.findall(r", \w+: ([\w.:]+)( = )?", signature)
        if sum(not default for _, default in parameters) <= len(arguments) <= len(parameters) and all(
            _fits(annotation, argument) for (annotation, _), argument in zip(parameters, arguments, strict=False)
        ):
            return returned
    raise AssertionError(f"TensorRT's {function.__name__} takes {signatures}, not {arguments}")


class Checked:
    """Named as the real class. Its own state starts with an underscore."""

    def __getattribute__(self, name):
        own = super().__getattribute__(name)
        if name.startswith("_"):
            return own
        theirs = getattr(getattr(real, type(self).__name__), name)
        assert callable(own) != isinstance(theirs, property), name

        def call(*arguments):
            returned, result = check_call(theirs, arguments), own(*arguments)
            assert returned != "None" or result is None, name
            assert (returned == "bool") == isinstance(result, bool), name
            return result

        return call if callable(own) else own

    def __setattr__(self, name, value):
        assert name.startswith("_") or getattr(getattr(real, type(self).__name__), name).fset, name
        super().__setattr__(name, value)


class World(SimpleNamespace):
    """What a test sets, and what it sees."""

    def fail(self, call):
        if call in self.failing:
            self.logger.log(real.ILogger.Severity.ERROR, self.failing[call])
        return call in self.failing


world = World()


def workspace_for(ranges):
    return 256 * sum(int(np.prod(high)) for _, _, high in ranges.values()) // 16


def plan_of(model, profiles, refittable=()):
    for tensor in model.graph.initializer:
        if tensor.name in refittable:
            tensor.ClearField("raw_data")
    return json.dumps([profiles, list(refittable)]).encode() + b"\n" + model.SerializeToString()


class INetworkDefinition(Checked):
    def __init__(self):
        self._refittable = []

    def mark_weights_refittable(self, name):
        self._refittable.append(name)
        return name in self._weight_names


class OnnxParser(Checked):
    def __init__(self, network, logger):
        check_call(real.OnnxParser.__init__, (network, logger))
        self._network = network

    def parse_from_file(self, path):
        self._network._model = onnx.load(path)
        self._network._weight_names = {tensor.name for tensor in self._network._model.graph.initializer}
        return not world.fail("parse_from_file")


class IOptimizationProfile(Checked):
    def __init__(self):
        self._ranges = {}

    def set_shape(self, name, *corners):
        self._ranges[name] = corners


class IBuilderConfig(Checked):
    def __init__(self):
        self._flags, self._profiles = {real.BuilderFlag.TF32}, []

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def set_compute_capability(self, capability, index):
        world.built_for = capability
        return index < self.num_compute_capabilities

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._ranges)
        return len(self._profiles) - 1


class Builder(Checked):
    def __init__(self, logger):
        check_call(real.Builder.__init__, (logger,))
        world.logger = logger

    def create_network(self, flags):
        assert flags == 1 << int(real.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        flags = {real.BuilderFlag.REFIT_INDIVIDUAL, real.BuilderFlag.STRIP_PLAN}
        assert config._flags == (flags if network._refittable else set())
        world.builds += 1
        world.while_building(config.progress_monitor)
        if world.fail("build_serialized_network"):
            return None
        for ranges in config._profiles:
            assert ranges.keys() == {port.name for port in network._model.graph.input}
            world.logger.log(real.ILogger.Severity.INFO, f"Total Activation Memory: {workspace_for(ranges) // 2} bytes")
        return plan_of(network._model, config._profiles, network._refittable)


class Runtime(Checked):
    def __init__(self, logger):
        check_call(real.Runtime.__init__, (logger,))
        world.logger = logger

    def deserialize_cuda_engine(self, plan):
        header, _, model = bytes(plan).partition(b"\n")
        if world.fail("deserialize_cuda_engine") or not header.startswith(b"[["):
            return None
        world.loads += 1
        return ICudaEngine(onnx.load_from_string(model), *json.loads(header))


class IRuntimeCache(Checked):
    def deserialize(self, blob):
        world.kernels_read.append(bytes(blob))
        return blob == b"kernels"

    def serialize(self):
        return b"kernels"

    def reset(self):
        return True


class IRuntimeConfig(Checked):
    _strategy = real.ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        return True


class ICudaEngine(Checked):
    def __init__(self, model, profiles, refittable):
        self._model, self._profiles, self._refittable = model, profiles, refittable
        self._inputs = [port.name for port in model.graph.input]
        self._ports = {port.name: port.type.tensor_type for port in (*model.graph.input, *model.graph.output)}
        self._session = None if refittable else session(model.SerializeToString())

    num_io_tensors = property(lambda self: len(self._ports))
    num_optimization_profiles = property(lambda self: len(self._profiles))
    refittable = property(lambda self: bool(self._refittable))

    def get_tensor_name(self, index):
        return list(self._ports)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._inputs else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return _TYPES[self._ports[name].elem_type]

    def get_tensor_location(self, name):
        return real.TensorLocation.DEVICE

    def get_tensor_format(self, name):
        return real.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return name == "shape"

    def get_tensor_profile_shape(self, name, profile):
        return [real.Dims(corner) for corner in self._profiles[profile][name]]

    def get_device_memory_size_for_profile_v2(self, profile):
        return workspace_for(self._profiles[profile])

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, how):
        assert getattr(how, "_strategy", how) == real.ExecutionContextAllocationStrategy.USER_MANAGED
        world.contexts += 1
        return None if world.fail("create_execution_context") else IExecutionContext(self)


class IExecutionContext(Checked):
    def __init__(self, engine):
        self._engine, self._profile, self._shapes, self._addresses = engine, 0, {}, {}

    def set_optimization_profile_async(self, profile, stream):
        if world.fail("set_optimization_profile_async"):
            raise RuntimeError("Error in set optimization profile async.")  # as the bindings do
        self._profile, self._shapes = profile, {}
        return True

    def set_input_shape(self, name, shape):
        low, _, high = self._engine._profiles[self._profile][name]
        self._shapes[name] = shape
        return all(np.less_equal(low, shape) & np.less_equal(shape, high)) and not world.fail("set_input_shape")

    def infer_shapes(self):
        self._lengths = {}
        for name, shape in self._shapes.items():
            for dim, length in zip(self._engine._ports[name].shape.dim, shape, strict=True):
                if dim.dim_param and self._lengths.setdefault(dim.dim_param, length) != length:
                    raise RuntimeError("infer_shapes error code: -1")
        return [name for name in self._engine._inputs if name not in self._shapes]

    def get_tensor_shape(self, name):
        dims = self._engine._ports[name].shape.dim
        return real.Dims([dim.dim_value or self._lengths.get(dim.dim_param, -1) for dim in dims])

    def set_device_memory(self, address, size):
        self._memory = address, size

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0 and not world.fail("set_tensor_address")

    def execute_async_v3(self, stream):
        if world.fail("execute_async_v3"):
            return False
        (address, size), needed = self._memory, workspace_for(self._engine._profiles[self._profile])
        assert address % 256 == 0 and size >= needed
        ctypes.memset(address, 0xFF, needed)  # NaN, for whatever shares the workspace's memory and should not
        arrays = {}
        for name, port in self._engine._ports.items():
            dtype = onnx.helper.tensor_dtype_to_np_dtype(port.elem_type)
            arrays[name] = _at(self._addresses[name], tuple(self.get_tensor_shape(name)), dtype)
        outputs = [name for name in arrays if name not in self._engine._inputs]
        results = self._engine._session.run(outputs, {name: arrays[name] for name in self._engine._inputs})
        for name, result in zip(outputs, results, strict=True):
            arrays[name][...] = result
        world.calls.append(SimpleNamespace(profile=self._profile, workspace=address, shapes=dict(self._shapes)))
        return True


class Weights(Checked):
    def __init__(self, dtype, address, count):
        real.Weights(dtype, address, count)
        self._dtype, self._address, self._count = dtype, address, count


class Refitter(Checked):
    def __init__(self, engine, logger):
        check_call(real.Refitter.__init__, (engine, logger))
        self._engine, self._given = engine, {}
        names = set(engine._refittable) - world.hidden
        self._tensors = {tensor.name: tensor for tensor in engine._model.graph.initializer if tensor.name in names}

    def get_all_weights(self):
        return list(self._tensors)

    def get_weights_prototype(self, name):
        return real.Weights(_TYPES[self._tensors[name].data_type])

    def set_named_weights(self, name, weights):
        self._given[name], tensor = weights, self._tensors[name]
        return (weights._dtype, weights._count) == (_TYPES[tensor.data_type], np.prod(tensor.dims))

    def get_missing_weights(self):
        return [name for name, tensor in self._tensors.items() if not tensor.raw_data and name not in self._given]

    def refit_cuda_engine(self):
        for name, weights in self._given.items():  # read only now, as TensorRT does
            tensor = self._tensors[name]
            array = _at(weights._address, tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
            tensor.CopyFrom(numpy_helper.from_array(np.zeros_like(array) if name in world.zeroed else array, name))
        self._engine._session = session(self._engine._model.SerializeToString())
        world.refits += 1
        return not world.fail("refit_cuda_engine")


def _at(address, shape, dtype):
    memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(shape)


def aligned_empty(shape, dtype):
    """As the card's allocator aligns."""
    nbytes = int(np.prod(shape)) * dtype.itemsize
    spare = torch.zeros(nbytes + 256, dtype=torch.uint8)
    start = -spare.data_ptr() % 256
    return spare[start : start + nbytes].view(dtype).reshape(tuple(shape))


@contextmanager
def installed(*, version=None, capability=(8, 9)):
    """As TensorRT-RTX, or as that `version` of TensorRT. With no `capability` there is no card."""
    names = "ILogger IProgressMonitor BuilderFlag NetworkDefinitionCreationFlag ExecutionContextAllocationStrategy"
    names += " TensorIOMode TensorLocation TensorFormat" + " ComputeCapability" * (version is None)
    module = SimpleNamespace(
        __version__=version or "1.0.fake",
        **{name: getattr(real, name) for name in names.split()},
        **{kind.__name__: kind for kind in (Builder, OnnxParser, Runtime, Refitter, Weights)},
    )
    vars(world).update(builds=0, loads=0, contexts=0, refits=0, calls=[], kernels_read=[], built_for=None)
    vars(world).update(failing={}, hidden=set(), zeroed=set(), while_building=lambda monitor: None)
    on_host = {
        "identify": lambda: capability and card.Identity("imaginary", capability),
        "unusable": lambda: None,
        "empty": aligned_empty,
        "stream": lambda: 0,
        "synchronize": lambda: None,
    }
    library.open_library.cache_clear()
    try:
        with mock.patch.object(library, "import_module", lambda name: module), mock.patch.multiple(card, **on_host):
            yield world
    finally:
        library.open_library.cache_clear()
