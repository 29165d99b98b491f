// The HadamardTransform op, on `count` quads. A thread holds one, and a work group whole runs of `size` channels.
//
// The matrix is a Kronecker power of a 4 x 4 one. Its first factor acts within a quad, and the others across threads.
#if THREADS % 64
#error A work group has to hold the longest run
#endif

KERNEL hadamard(READS(x), UPDATES(out), int count, int size) {
  local float4 shared[THREADS];
  const int index = (int)get_global_id(0);
  float4 v = widen(AT(quad, x)[min(index, count - 1)]);
  v = 0.5f * total(v) - v.wzyx;
  for (int stride = 1; 4 * stride < size; stride *= 4) {
    SYNC;
    shared[THREAD] = v;
    SYNC;
    v = 0.5f * (v + shared[THREAD ^ stride] + shared[THREAD ^ 2 * stride] - shared[THREAD ^ 3 * stride]);
  }
  if (index < count) store_quad(v, AT(item, out) + 4 * index);
}
