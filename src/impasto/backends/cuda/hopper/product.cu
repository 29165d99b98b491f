// Linear layers and convolutions: out[rows, columns] = a[rows, depth] * weight[columns, depth]^T, summed in float32.
//
// One thread feeds a ring of STAGES slots through the copy engine, 64 elements of depth a slot. Two warpgroups
// multiply, each holding SLABS slabs of 64 x BN sums.
//   Together (ALTERNATE 0) they share one tile, which suits a product of about one tile per processor.
//   Alternating, each has tiles of its own, and one's epilogue hides behind the other's products.
// A cluster of blocks either shares each weight tile (`paired`) or divides the depth of one tile (`splits`).
//
// The biases are the sums' starting values, so their latency hides behind the ring's first fill. Weights do not depend
// on the kernel before, so the first `early` slots get theirs while it is still running.
// All sums have a fixed order. Channel counts are multiples of 8, but for the columns if BN is 8. `out` may be the
// residual.
//
// product.py puts before this: BN, SLABS, ALTERNATE, HALO, STAGES, BF16 and the fields of Extras; ptx.cuh;
// wgmma() for that BN; work.cuh; gathered.cuh or halo.cuh; and epilogue.cuh.

INLINE void pin(Products& sums) {
#pragma unroll
  for (int i = 0; i < SLABS * BN / 2; ++i) pin(sums[i / (BN / 2)][i % (BN / 2)]);
}

INLINE void consume(const Work& w, char* memory, int warp, int lane) {
  const Params& p = w.p;
  const int group = warp / 4, first_slab = ALTERNATE ? 0 : group * SLABS, warp_row = 64 * first_slab + warp % 4 * 16;
  const bool finishes = p.splits.value == 1 || owner_of(warp, p.splits.value) == w.rank;
  Multiplier multiplier;
  if (ALTERNATE && group) multiplier.skip_tile(w);
  int unit = w.first + (ALTERNATE ? group * p.clusters : 0);
  Tile tile = w.tile(unit);
  if (p.bias && lane <= BN / 16) prefetch_l1(p.bias + min(tile.column + 16 * lane, p.columns - 1));
  await_inputs();
  release_next_kernel();

  for (; unit < p.units; tile = w.tile(unit += (ALTERNATE ? 2 : 1) * p.clusters)) {
    const Lane t{p, tile, lane, tile.row + warp_row + lane / 4, memory + STAGING + warp * STAGING_BYTES};
    Sums sums;
    float scale[SLABS][2];
#if FP8 || INT8
    Products products;
    float worth[SLABS][2];
    clear(products);
    load_worths(t, worth);
#pragma unroll
    for (int i = 0; i < SLABS * 2; ++i) scale[i / 2][i % 2] = 1;
#else
    Products& products = sums;
    if (finishes) start(t, sums, scale);
    else clear(sums);
    if (const Tile next = w.tile(unit + (ALTERNATE ? 2 : 1) * p.clusters); next.row < p.rows) prefetch_start(t, next);
#endif

    if (ALTERNATE && unit != w.first) named_sync(TURN_BARRIER + group, 256);
    pin(products);
    multiplier.issue(w, tile, products, first_slab, lane);
    // A barrier tells only two rounds apart, so the other warpgroup must not look past slots that are not yet full.
    Ring<STAGES> ahead = multiplier.ring;
#pragma unroll 1
    for (int slot = 0; slot < w.adds_residual * RESIDUAL_SLOTS; ++slot, ahead.next())
      barrier_wait(w.barrier(FULL, ahead.slot), ahead.parity);
    if (ALTERNATE && unit + p.clusters < p.units) named_arrive(TURN_BARRIER + (group ^ 1), 256);
    if (HAS_GATE) prefetch_gate(t);
    wgmma_wait<0>();
    multiplier.release_last(w, lane);
    pin(products);

#if FP8 || INT8
    widen(t, products, sums, worth, finishes && p.bias);
#endif
    if (HAS_GATE) apply_gate(t, sums);
    if (w.adds_residual) add_residual(w, multiplier.ring, sums, warp_row, lane);
    if (ALTERNATE) multiplier.skip_tile(w);
    if (!ALTERNATE && !HALO && SLABS == 1 && p.splits.value > 1) gather(w, sums[0], memory, warp, lane);
    if (!finishes) continue;
    if (ROTATES) rotate_heads(t, sums);
    if (!HALO && !WIDE && p.row_moments) store_row_moments(t, sums);
    if (!WIDE && p.channel_moments) store_channel_moments(t, sums, group, warp);
    if constexpr (BN == 8) store_thin(t, sums);
    else if (HALO || HAS_GATE || ROTATES || !(SWIGLU || p.gated)) store_plain(t, sums, scale);
    else store_gated(t, sums, scale);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) product(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(RESIDUAL_SLOTS < STAGES);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Work work(p, __cvta_generic_to_shared(memory));
  if (threadIdx.x == 32) prefetch_map(p.weight), prefetch_map(p.x);
  if (threadIdx.x < STAGES) {
    constexpr int READERS = ALTERNATE ? 4 : 8;
    barrier_init(work.barrier(FULL, lane), 1);
    barrier_init(work.barrier(EMPTY, lane), READERS << p.paired);
    if (lane < PATCH_SLOTS) {
      barrier_init(work.barrier(LANDED, lane), 1);
      barrier_init(work.barrier(READY, lane), 3);
      barrier_init(work.barrier(USED, lane), READERS);
    }
    publish_barriers();
  }
  if (p.paired) cluster_sync();
  else __syncthreads();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(HALO ? 72 : 40));
    if (threadIdx.x == 0) feed(work);
    if (warp) assist(work, memory, threadIdx.x - 32);
    if (p.splits.value > 1) cluster_sync(), cluster_sync();  // those in gather()
    if (p.paired) cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(HALO ? 216 : 232));
    consume(work, memory, warp - 4, lane);
    if (p.paired) cluster_sync();  // the partner may still be signalling this block's barriers
  }
}
