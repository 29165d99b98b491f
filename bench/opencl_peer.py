"""CLBlast's time for an op, in float32. CLBlast gets its favourite layout, and no prologue, epilogue or softmax."""

import ctypes
import ctypes.util
import math
import time

import numpy as np
import pyopencl as cl

from impasto.graph.ops import Attention, Conv, Linear

ROW_MAJOR, PLAIN, TRANSPOSED, CROSS_CORRELATION = map(ctypes.c_int, (101, 111, 112, 151))
ONE, ZERO = ctypes.c_float(1), ctypes.c_float(0)
CALLS = 3


class ClBlast:
    def __init__(self, context, path=None):
        if not (path := path or ctypes.util.find_library("clblast")):
            raise OSError("CLBlast is not installed (on Debian, libclblast1)")
        self.library, self.context = ctypes.CDLL(path), context

    def seconds(self, op):
        """CLBlast's seconds for an op, by method; empty for an op that CLBlast does not have."""
        return {name: self._time(run) for name, run in self._methods(op).items()}

    def _methods(self, op):
        if isinstance(op, Linear):
            (n, k), m = op.weight.shape, op.out.rows
            a, b, c = self._buffers(m * k, n * k, m * n)
            return {
                "gemm": lambda: self._gemm(PLAIN, m, n, k, a, b, c),
                "gemm, transposed": lambda: self._gemm(TRANSPOSED, m, n, k, a, b, c),
            }
        if isinstance(op, Conv):
            (outputs, inputs), (images, height, width, _) = op.weight.shape[:2], op.out.shape
            pixels, sides = height * width, (height * op.stride, width * op.stride)
            window = (CROSS_CORRELATION, inputs, *sides, 3, 3, 1, 1, op.stride, op.stride, 1, 1)
            sizes = images * inputs * math.prod(sides), op.weight.size, images * outputs * pixels, 9 * inputs * pixels
            x, filters, out, columns = self._buffers(*sizes)

            def im2col():
                for _ in range(images):
                    self._call("im2col", *window, x, 0, columns, 0)
                    self._gemm(PLAIN, outputs, pixels, 9 * inputs, filters, columns, out)

            return {
                "convgemm": lambda: self._call("convgemm", *window, outputs, images, x, 0, filters, 0, out, 0),
                "im2col": im2col,
            }
        if isinstance(op, Attention):
            batch, m, n, d = op.q.images * op.heads, op.queries, op.keys, op.head_size
            q, k, scores, out = self._buffers(batch * m * d, batch * n * d, batch * m * n, batch * m * d)

            def batched(order, m, n, k, a, b, c):
                operands = a, 0, k, m * k, b, 0, n if order is PLAIN else k, n * k, ZERO, c, 0, n, m * n
                self._call("gemmStridedBatched", ROW_MAJOR, PLAIN, order, m, n, k, ONE, *operands, batch)

            def both():
                batched(TRANSPOSED, m, n, d, q, k, scores)
                batched(PLAIN, m, d, n, scores, k, out)

            return {"batched gemm": both}
        return {}

    def _buffers(self, *counts):
        buffers = [self.context.allocate(4 * count) for count in counts]
        for buffer in buffers:
            cl.enqueue_fill_buffer(self.context.queue, buffer, np.float32(0.01), 0, buffer.size)
        return buffers

    def _gemm(self, order, m, n, k, a, b, c):
        self._call(
            "gemm", ROW_MAJOR, PLAIN, order, m, n, k, ONE, a, 0, k, b, 0, n if order is PLAIN else k, ZERO, c, 0, n
        )

    def _call(self, routine, *arguments):
        def typed(value):
            if isinstance(value, cl.Buffer):
                return ctypes.c_void_p(value.int_ptr)
            return ctypes.c_size_t(value) if isinstance(value, int) else value

        queue = ctypes.c_void_p(self.context.queue.int_ptr)
        if status := getattr(self.library, f"CLBlastS{routine}")(*map(typed, arguments), ctypes.byref(queue), None):
            raise RuntimeError(f"CLBlast's {routine} returned {status}")

    def _time(self, run):
        """The seconds of one call in the better of two rounds, after a call that compiles."""
        rounds = []
        for calls in (1, CALLS, CALLS):
            self.context.queue.finish()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            self.context.queue.finish()
            rounds.append((time.perf_counter() - start) / calls)
        return min(rounds)
