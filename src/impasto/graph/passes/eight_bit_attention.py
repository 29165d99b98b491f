"""The pass that lets a denoiser's long attention run in 8 bits."""

from dataclasses import replace

from impasto.graph.graph import Graph
from impasto.graph.ops import Attention, Op
from impasto.graph.passes.fuse import Accepts

HEAD_SIZE = 128  # the one that kernels are written for
LEAST_TOKENS = 2048  # with fewer, rounding the keys and values takes longer than it saves


def round_attention(graph: Graph, accepts: Accepts) -> Graph:
    def rewritten(op: Op) -> Op:
        if not isinstance(op, Attention) or op.causal or op.bias or op.cross:
            return op
        suits = op.head_size == HEAD_SIZE and op.keys >= LEAST_TOKENS
        return rounded if suits and accepts(rounded := replace(op, eight_bit=True)) else op

    return graph.with_ops(map(rewritten, graph.ops))
