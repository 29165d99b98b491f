"""Fit a small network in a given time. Such networks are bound by kernel launches, so each step is a CUDA graph."""

import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, ...]


class Optimiser:
    """Muon for the hidden matrices and AdamW for the rest, with clipping and a running average, on flat buffers.

    torch.optim.Muon takes no convolutions and launches kernels for each matrix; here equal shapes share them.
    The network computes with a copy of the weights in `dtype`, which spares autocast's cast of each one.
    """

    MUON_RATE, ADAM_RATE, DECAY, MOMENTUM, AVERAGE = 0.01, 2e-3, 0.02, 0.95, 0.99

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        # Odd sizes go last, so that the others stay aligned.
        self.parameters = sorted(network.parameters(), key=lambda p: (_matrix_shape(p), -(p.numel() % 8)), reverse=True)
        self.weights = _flatten([p.detach() for p in self.parameters]).float()
        self.average, self.working = self.weights.clone(), self.weights.to(dtype, copy=True)
        self.gradient, self.velocity = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self._point_at(self.working)

        self.matrices, start = [], 0
        for shape, group in itertools.groupby(self.parameters, _matrix_shape):
            if shape:
                end = start + sum(p.numel() for p in group)
                self.matrices.append((slice(start, end), shape))
                start = end
        rest = self.weights[start:]
        rest.grad = self.gradient[start:]
        self.muon_rate, self.adam_rate = rest.new_zeros(()), rest.new_zeros(())
        self.adam = torch.optim.AdamW(
            [rest], lr=self.adam_rate, betas=(0.9, 0.99), weight_decay=0, fused=True, capturable=rest.is_cuda
        )

    def set_pace(self, share: float) -> None:
        self.muon_rate.fill_(share * self.MUON_RATE)
        self.adam_rate.fill_(share * self.ADAM_RATE)

    def step(self, loss: Tensor) -> None:
        self.gradient.copy_(_flatten(torch.autograd.grad(loss, self.parameters))).nan_to_num_(0, 0, 0)
        self.gradient.div_(self.gradient.norm().clamp(min=1))
        self.velocity.lerp_(self.gradient, 1 - self.MOMENTUM)
        ahead = self.gradient.lerp(self.velocity, self.MOMENTUM).to(self.working.dtype)
        for span, (rows, columns) in self.matrices:
            update = _orthogonalise(ahead[span].view(-1, rows, columns)).reshape(-1)
            weights = self.weights[span]
            weights.sub_((self.DECAY * weights).add_(update, alpha=max(1, rows / columns) ** 0.5) * self.muon_rate)
        self.adam.step()
        self.average.lerp_(self.weights, 1 - self.AVERAGE)
        self.working.copy_(self.weights)

    def finish(self) -> None:
        """Leave the network with its averaged weights, in float32."""
        self._point_at(self.average)
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()

    def _point_at(self, flat: Tensor) -> None:
        for p, values in zip(self.parameters, flat.split([p.numel() for p in self.parameters]), strict=True):
            p.data = values.view(_channels_last(p).shape).movedim(-1, 1) if p.ndim == 4 else values.view(p.shape)


def _matrix_shape(parameter: Tensor) -> tuple[int, ...]:
    """Rows and columns of a hidden layer's weight; () for vectors, tables and the layers at either end."""
    hidden = parameter.ndim > 1 and all(side % 16 == 0 for side in parameter.shape[:2])
    return (len(parameter), parameter.numel() // len(parameter)) if hidden else ()


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1) if tensor.ndim == 4 else tensor


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_channels_last(tensor).reshape(-1) for tensor in tensors])


def _orthogonalise(x: Tensor) -> Tensor:
    """Bring the singular values of a stack of matrices near 1 (Jordan et al. 2024, Muon: Newton-Schulz iteration)."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def _graphed(step: Callable[..., Tensor], example: Batch) -> Callable[..., Tensor]:
    """`step` as a CUDA graph for batches shaped like `example`, or `step` itself if it cannot be captured."""
    if not example[0].is_cuda:
        return step
    inputs = [tensor.clone() for tensor in example]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):  # libraries choose kernels and AdamW makes its state
            step(*inputs)
        try:
            with torch.cuda.graph(graph, stream=stream):
                loss = step(*inputs)
        except RuntimeError as error:
            print(f"No CUDA graph, so training is slower: {error}", flush=True)
            return step
        finally:
            torch.cuda.synchronize()

    def replay(*batch: Tensor) -> Tensor:
        for target, tensor in zip(inputs, batch, strict=True):
            target.copy_(tensor)
        graph.replay()
        return loss

    return replay


def fit(
    name: str,
    network: nn.Module,
    dtype: torch.dtype,
    loss: Callable[..., Tensor],
    sources: Sequence[Callable[[], Batch]],
    deadline: float,
    pace: float = 1.0,
) -> None:
    """Lower `loss(*batch)` until `deadline` on time.monotonic's clock. Each source gives batches of one shape."""
    optimiser = Optimiser(network, dtype)

    def step(*batch: Tensor) -> Tensor:
        value = loss(*batch)
        optimiser.step(value)
        return value.detach()

    called = time.monotonic()
    turns = itertools.cycle([(source, _graphed(step, source())) for source in sources])
    start = time.monotonic()
    deadline = max(deadline, start + 0.6 * (deadline - called))  # a slow start must not leave a network untrained
    say = partial(print, f"{name}:", flush=True)
    say(f"ready in {start - called:.1f} s, training for {deadline - start:.1f} s")
    losses, reports = [], 0
    for count, (source, run) in enumerate(turns, 1):
        progress = min(1.0, (time.monotonic() - start) / max(deadline - start, 1e-3))
        optimiser.set_pace(pace * min(count / 100, 1.0, (1 - progress) / 0.7))
        losses.append(run(*source()).clone())
        if count % 8 == 0:
            losses[-1].item()  # or the host runs far ahead of the card, and the clock means nothing
        if progress >= (reports + 1) / 8:
            say(f"step {count}, loss {torch.stack(losses).mean().item():.5f}")
            losses, reports = [], int(8 * progress)
        if progress == 1:
            break
    optimiser.finish()
