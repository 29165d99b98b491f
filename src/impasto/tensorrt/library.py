"""Every call of TensorRT, and the check of every status that it returns. No decision is made here.

TensorRT 10.2 and later and TensorRT-RTX spell all of these alike. Addresses and streams are plain integers.
"""

import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from impasto.engines.selection import ShapeRange
from impasto.errors import DeviceError, EngineError

UNTRIED = "Running TensorRT engines has not been tried on hardware"
MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")  # the last is the wheel without its metapackage
_OLDEST = (10, 2)  # the first that can refit chosen weights only
_WORKSPACE_LINE = re.compile(r"Total Activation Memory: (\d+)")


class IoTensor(NamedTuple):
    name: str
    is_input: bool
    dtype: str  # TensorRT's name, such as HALF
    plain: bool  # on the card, row after row, and read as data, not as a shape


class Built(NamedTuple):
    plan: memoryview
    workspaces: list[int]  # per profile, as the builder reported them; empty if it did not


@cache
def open_library() -> "TensorRTLibrary":
    for name in MODULES:
        try:
            if hasattr(module := import_module(name), "Builder"):  # any folder of that name imports too
                return TensorRTLibrary(module)
        except (ImportError, OSError) as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                raise DeviceError(f"{name} is installed but does not load ({error}). Install it again.") from error
    raise DeviceError(
        'TensorRT is not installed. In the source folder, run: pip install ".[tensorrt]", or for RTX cards '
        '".[tensorrt-rtx]".'
    )


class TensorRTLibrary:
    def __init__(self, trt: Any) -> None:
        self.trt, self.is_rtx = trt, hasattr(trt, "ComputeCapability")
        self.name = f"TensorRT{'-RTX' * self.is_rtx} {trt.__version__}"
        if not self.is_rtx and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
            raise DeviceError(f"{self.name} is too old; 10.2 or later is needed. Run: pip install -U tensorrt")
        errors: list[str] = []
        workspaces: list[int] = []

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, text: str) -> None:
                if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                    errors[:] = [*errors[-1:], text]
                elif found := _WORKSPACE_LINE.match(text):
                    workspaces.append(int(found[1]))

        # TensorRT keeps the first logger that it is given for the life of the process.
        self.logger, self._errors, self._workspaces = Logger(), errors, workspaces

    def check(self, action: str, call: Callable[..., Any], *arguments: Any) -> Any:
        """The call's result. A failure may be None, False or an exception, and its cause is in the log."""
        self._errors.clear()
        try:
            result = call(*arguments)
        except (RuntimeError, ValueError, TypeError) as error:  # a constructor that fails is a TypeError
            self._errors.append(str(error))
            result = None
        if result is None or result is False:
            cause = " ".join(self._errors[0].split())[:400] if self._errors else "it gave no reason"
            if "out of memory" in cause.lower() or "OutOfMemory" in cause:
                raise MemoryError(cause)
            raise EngineError(f"{self.name} could not {action}: {cause}")
        return result

    def build(
        self,
        model: Path,
        profiles: Sequence[Mapping[str, ShapeRange]],
        refittable: Collection[str] = (),
        *,
        for_turing: bool = False,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Built:
        """`refittable` weights are left out of the plan."""
        trt, check = self.trt, self.check
        builder = check("start", trt.Builder, self.logger)
        strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = check("start a network", builder.create_network, strongly_typed)
        parser = check("start its parser", trt.OnnxParser, network, self.logger)  # it owns the weights until the end
        check("read the network", parser.parse_from_file, str(model))
        config = check("configure a build", builder.create_builder_config)
        config.clear_flag(trt.BuilderFlag.TF32)
        if refittable:
            # Plain REFIT would strip the parser's own constants too, which no checkpoint can supply.
            config.set_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)
            config.set_flag(trt.BuilderFlag.STRIP_PLAN)
        for name in refittable:
            check(f"make {name} refittable", network.mark_weights_refittable, name)
        if for_turing:
            config.num_compute_capabilities = 1
            check("build for this card", config.set_compute_capability, trt.ComputeCapability.SM75, 0)
        for number, ranges in enumerate(profiles):
            check(f"add profile {number}", self._add_profile, builder, config, ranges, number)

        self._workspaces.clear()
        config.progress_monitor = monitor = _monitor(trt)
        with ThreadPoolExecutor(1) as pool:  # so that this thread can feel Ctrl-C
            build = pool.submit(check, "build the engine", builder.build_serialized_network, network, config)
            try:
                while not wait([build], 0.2).done:
                    progress(min(len(self._workspaces), len(profiles)), len(profiles))
            finally:
                monitor.stop.set()
        return Built(memoryview(build.result()), list(self._workspaces) * (len(self._workspaces) == len(profiles)))

    def load(self, plan: bytes | memoryview, kernels: bytes | None = None) -> "Loaded":
        return Loaded(self, plan, kernels)

    @staticmethod
    def _add_profile(builder: Any, config: Any, ranges: Mapping[str, ShapeRange], number: int) -> bool:
        profile = builder.create_optimization_profile()
        for name, corners in ranges.items():
            profile.set_shape(name, *map(tuple, corners))
        return bool(config.add_optimization_profile(profile) == number)


def _monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        stop = threading.Event()

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None: ...

        def phase_finish(self, phase: str) -> None: ...

        def step_complete(self, phase: str, step: int) -> bool:
            return not self.stop.is_set()

    return Monitor()


class Loaded:
    """An engine on the current card. `kernels` are those that TensorRT-RTX compiled for it in an earlier process."""

    def __init__(self, library: TensorRTLibrary, plan: bytes | memoryview, kernels: bytes | None) -> None:
        self._library, self._check, trt = library, library.check, library.trt
        self._runtime = self._check("start", trt.Runtime, library.logger)
        self._engine = engine = self._check("load the engine", self._runtime.deserialize_cuda_engine, plan)
        self.ports = [self._port(engine.get_tensor_name(index)) for index in range(engine.num_io_tensors)]
        self.profiles: int = engine.num_optimization_profiles
        self._strategy, self._kernels = trt.ExecutionContextAllocationStrategy.USER_MANAGED, None
        if library.is_rtx:
            config = self._check("configure the engine", engine.create_runtime_config)
            config.set_execution_context_allocation_strategy(self._strategy)
            self._strategy, self._kernels = config, self._check("start a cache", config.create_runtime_cache)
            if kernels and not self._kernels.deserialize(kernels):  # of another card or driver: they are compiled anew
                self._check("empty its cache", self._kernels.reset)
            self._check("use its cache", config.set_runtime_cache, self._kernels)

    def shapes(self, name: str, profile: int) -> ShapeRange:
        return ShapeRange(*map(tuple, self._engine.get_tensor_profile_shape(name, profile)))

    def workspace_bytes(self, profile: int) -> int:
        return int(self._engine.get_device_memory_size_for_profile_v2(profile))

    def kernels(self) -> bytes | None:
        return None if self._kernels is None else bytes(self._check("save its cache", self._kernels.serialize))

    def context(self, profile: int, stream: int) -> "ExecutionContext":
        """It has no device memory of its own."""
        context = self._check("make a context", self._engine.create_execution_context, self._strategy)
        self._check(f"select profile {profile}", context.set_optimization_profile_async, profile, stream)
        return ExecutionContext(self, context, self._check)

    def refit(self, names: Collection[str], read: Callable[[str, str], NDArray[Any]]) -> None:
        """`read(name, dtype)` gives a contiguous array. Nothing may be running."""
        trt, check = self._library.trt, self._check
        if not self._engine.refittable:
            raise EngineError("This engine's weights are built in, and cannot be changed. Build it to be refitted.")
        refitter = check("start a refit", trt.Refitter, self._engine, self._library.logger)
        if unknown := set(names) - set(refitter.get_all_weights()):
            raise EngineError(f"The engine cannot take {len(unknown)} of the weights, such as {min(unknown)}.")
        held = []  # TensorRT keeps only their addresses
        for name in names:
            dtype = refitter.get_weights_prototype(name).dtype
            held.append(array := read(name, dtype.name))
            check(f"take {name}", refitter.set_named_weights, name, trt.Weights(dtype, array.ctypes.data, array.size))
        if missing := refitter.get_missing_weights():
            raise EngineError(f"The engine needs {len(missing)} more of its weights, such as {min(missing)}.")
        check("refit the engine", refitter.refit_cuda_engine)

    def _port(self, name: str) -> IoTensor:
        engine, trt = self._engine, self._library.trt
        plain = (
            engine.get_tensor_location(name) == trt.TensorLocation.DEVICE
            and engine.get_tensor_format(name) == trt.TensorFormat.LINEAR
            and not engine.is_shape_inference_io(name)
        )
        return IoTensor(
            name, engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT, engine.get_tensor_dtype(name).name, plain
        )


class ExecutionContext:
    def __init__(self, engine: Loaded, context: Any, check: Callable[..., Any]) -> None:
        # Attributes are dropped in this order, and a context must not outlive its engine's configuration.
        self._context, self._check, self._engine = context, check, engine

    def resolve(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
        """The outputs' shapes for these inputs'. A length that depends on the data is -1."""
        for name, shape in shapes.items():
            self._check(f"give {name} the shape {tuple(shape)}", self._context.set_input_shape, name, tuple(shape))
        if unset := self._check("make these shapes agree", self._context.infer_shapes):
            raise EngineError(f"The engine needs more than a shape for {', '.join(unset)}.")
        outputs = (port.name for port in self._engine.ports if not port.is_input)
        return {name: tuple(self._context.get_tensor_shape(name)) for name in outputs}

    def enqueue(self, addresses: Mapping[str, int], workspace: int, workspace_bytes: int, stream: int) -> None:
        self._context.set_device_memory(workspace, workspace_bytes)
        for name, address in addresses.items():
            self._check(f"take the address of {name}", self._context.set_tensor_address, name, address)
        self._check("run the engine", self._context.execute_async_v3, stream)
