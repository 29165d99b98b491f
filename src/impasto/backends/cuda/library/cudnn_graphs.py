"""Convolution and attention through cuDNN's graph API, which takes our buffers and lets a plan be stored."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from impasto.backends.cuda import kernel_cache
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Deferred, Kernel, Launch, Site, heads_are_aligned
from impasto.backends.cuda.library import torch_ops, workspace_bytes
from impasto.graph.ops import Attention, Conv
from impasto.graph.values import Precision

_CONV_CHOICES = 3
_MOST_REMEMBERED = 512
_Operands = dict[str, torch.Tensor]
_Describe = Callable[[Any, dict[str, Any]], Any]  # adds the op to a graph, given its tensors; returns the result

_plans: dict[Path, Any] = {}


def conv_kernels(op: Conv, precision: Precision) -> list[Kernel]:
    if precision == "f32" or op.upsample or op.tail or op.image_bias or op.x.channels % 8 or op.out.channels % 8:
        return []
    room = workspace_bytes(op.out.rows * op.out.channels)
    return [Kernel(f"cudnn {rank}", partial(_conv_launches, rank), room) for rank in range(_CONV_CHOICES)]


def attention_kernels(op: Attention, precision: Precision, card: Card) -> list[Kernel]:
    """Each new shape costs cuDNN a compilation, so it is asked only for the long sequences on which it can win."""
    if precision == "f32" or op.causal or op.keys < 1024 or op.head_size > 128 or not heads_are_aligned(op):
        return []
    if card.cudnn_finds_runtime:
        return [Kernel("cudnn", _attention_launches, 1 << 20)]
    # A torch that is too old for Triton cannot be relied on here.
    return [Kernel("cudnn", _attention_through_torch, 1 << 20)] if card.triton else []


def _conv_launches(rank: int, site: Site[Conv]) -> Iterator[Launch]:
    op = site.op
    operands = {
        name: site[name].permute(0, 3, 1, 2) for name in ("x", "weight", "residual", "out") if name in site.tensors
    }
    operands["bias"] = site["bias"].view(1, 1, 1, -1).permute(0, 3, 1, 2)

    def describe(graph: Any, t: dict[str, Any]) -> Any:
        sizes = {"pre_padding": [op.pad] * 2, "post_padding": [1, 1], "stride": [op.stride] * 2, "dilation": [1, 1]}
        result = graph.conv_fprop(image=t["x"], weight=t["weight"], **sizes)
        if op.residual:  # in this order it is the pattern that cuDNN has ready-made kernels for
            result = graph.add(a=result, b=t["residual"])
        return graph.bias(input=result, bias=t["bias"])

    yield Deferred(_launch, site, operands, describe, f"conv {op.stride} {op.pad}", rank, compiled=False)


def _attention_launches(site: Site[Attention]) -> Iterator[Launch]:
    op = site.op

    def by_head(name: str) -> torch.Tensor:
        tokens, stride = op.keys if name in "kv" else op.queries, getattr(op, name).stride
        shape = (op.q.images, getattr(op, name).channels // op.head_size, tokens, op.head_size)
        return site[name].as_strided(shape, (tokens * stride, op.head_size, stride, 1))

    def describe(graph: Any, t: dict[str, Any]) -> Any:
        return graph.sdpa(q=t["q"], k=t["k"], v=t["v"], attn_scale=1 / op.divisor, generate_stats=False)[0]

    what = f"attention {op.divisor}"  # a stored plan holds its scale
    yield Deferred(
        _launch, site, {name: by_head(name) for name in ("q", "k", "v", "out")}, describe, what, 0, compiled=True
    )


def _attention_through_torch(site: Site[Attention]) -> Iterator[Launch]:
    """The same kernels through the front end that is linked into torch. It costs a copy, and stores no plan."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    (attend,) = torch_ops.KERNEL.launches(site)

    def launch() -> None:
        with sdpa_kernel(order, set_priority=True):
            attend()

    yield launch


@cache
def _handle(card: Card) -> int:
    import cudnn

    return int(cudnn.create_handle())


def _launch(
    site: Site[Any], operands: _Operands, describe: _Describe, what: str, rank: int, *, compiled: bool
) -> Launch:
    import cudnn

    handle, room = _handle(site.card), site.scratch.nbytes
    layout = [(name, tuple(t.shape), t.stride(), t.dtype) for name, t in operands.items()]
    identity = (
        what,
        rank,
        room,
        layout,
        site.card.name,
        site.card.processors,
        cudnn.backend_version(),
        cudnn.__version__,
    )
    key = kernel_cache.path_for(identity, ".cudnn")
    if key not in _plans:
        if len(_plans) >= _MOST_REMEMBERED:
            del _plans[next(iter(_plans))]
        build = partial(_build, handle, operands, describe, rank, room, compiled)
        _plans[key] = _remembered(key, handle, build) if compiled else build()
    graph, workspace = _plans[key], site.scratch.data_ptr()
    addresses = {uid: tensor.data_ptr() for uid, tensor in enumerate(operands.values(), 1)}

    def launch() -> None:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(addresses, workspace, handle=handle)

    return launch


def _remembered(path: Path, handle: int, build: Callable[[], Any]) -> Any:
    import cudnn

    if (stored := kernel_cache.read(path)) is not None:
        with suppress(RuntimeError):
            graph = cudnn.pygraph(handle=handle)
            graph.deserialize(handle, list(stored))
            return graph
    graph = build()
    with suppress(RuntimeError):
        kernel_cache.write(path, bytes(graph.serialize()))
    return graph


def _build(handle: int, operands: _Operands, describe: _Describe, rank: int, room: int, compiled: bool) -> Any:
    """The plan is the `rank`th, from 0, of those in cuDNN's order that repeat exactly and fit the workspace."""
    import cudnn

    kinds, notes = cudnn.data_type, cudnn.numerical_note
    kind = kinds.HALF if operands["out"].dtype == torch.float16 else kinds.BFLOAT16
    graph = cudnn.pygraph(
        io_data_type=kind, intermediate_data_type=kinds.FLOAT, compute_data_type=kinds.FLOAT, handle=handle
    )
    uids = {name: uid for uid, name in enumerate(operands, 1)}
    inputs = {
        name: graph.tensor(dim=list(t.shape), stride=list(t.stride()), data_type=kind, name=name, uid=uids[name])
        for name, t in operands.items()
        if name != "out"
    }
    result, out = describe(graph, inputs), operands["out"]
    result.set_output(True).set_dim(list(out.shape)).set_stride(list(out.stride())).set_data_type(kind)
    result.set_uid(uids["out"])
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.deselect_numeric_notes([notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION, notes.WINOGRAD, notes.FFT])
    graph.deselect_workspace_greater_than(room)
    if not compiled:
        graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
    built = 0
    for index in range(graph.get_execution_plan_count()):
        with suppress(RuntimeError, cudnn.cudnnGraphNotSupportedError):
            graph.build_plan_at_index(index)  # which also makes it the plan that runs
            built += 1
        if built > rank:
            return graph
    raise RuntimeError(f"cuDNN has {built} plans for this op")
