// Linear layers and convolutions: out[rows, columns] = a[rows, depth] * weight[columns, depth]^T, summed in float32.
//
// One thread feeds a ring of STAGES slots through the copy engine, 64 elements of depth a slot. Two warpgroups
// multiply, each holding SLABS slabs of 64 x BN sums.
//   Together (ALTERNATE 0) they share one tile, which suits a product of about one tile per processor.
//   Alternating, each has tiles of its own, and one's epilogue hides behind the other's products.
// A cluster of blocks either shares each weight tile (`paired`) or divides the depth of one tile (`splits`).
//
// Weights do not depend on the kernel before, so the first `early` slots get theirs while it is still running. So do
// the biases, which are the sums' starting values unless factors.cuh has more to do.
// All sums have a fixed order. Channel counts are multiples of 8, but for the columns if BN is 8. `out` may be the
// residual.
//
// product.py puts before this: BN, SLABS, ALTERNATE, HALO, STAGES, BF16 and the fields of Extras; ptx.cuh;
// wgmma() for that BN; work.cuh; gathered.cuh or halo.cuh; epilogue.cuh; factors.cuh; and store.cuh.

INLINE void pin(Products& sums) {
#pragma unroll
  for (int i = 0; i < SLABS * BN / 2; ++i) pin(sums[i / (BN / 2)][i % (BN / 2)]);
}

INLINE void consume(const Work& w, char* memory, int warp, int lane) {
  const Params& p = w.p;
  const int group = warp / 4, first_slab = ALTERNATE ? 0 : group * SLABS, warp_row = 64 * first_slab + warp % 4 * 16;
  const bool finishes = !SPLITS || p.splits.value == 1 || owner_of(warp, p.splits.value) == w.rank;
  Multiplier multiplier;
  if (ALTERNATE && group) multiplier.skip_tile(w);
  const int first = w.first + (ALTERNATE ? group * p.clusters : 0), stride = ALTERNATE ? 2 : 1;
  if (!p.early) await_inputs();

  for (int unit = first, round = ALTERNATE ? group : 0; unit < p.units; unit += stride * p.clusters, round += stride) {
    const Tile tile = w.tile(unit);
    const Lane t{p, tile, lane, tile.row + warp_row + lane / 4, memory + STAGING + warp * STAGING_BYTES};
    Sums sums;
    RowFactors rows;
#if FP8 || INT8
    Products products;
    clear(products);
#else
    Products& products = sums;
    if (finishes && p.bias && !HAS_FACTORS) start_at_bias(t, sums);
    else clear(sums);
#endif
    if (unit == first) await_inputs(), release_next_kernel();
    if (!IS_LINEAR && finishes && p.image_bias) add_image_bias(t, sums);
    if (!HAS_FACTORS) prefetch_bias(t, w.tile(unit + stride * p.clusters));
    rows.request(t);

    if (ALTERNATE && unit != w.first) named_sync(TURN_BARRIER + group, 256);
    pin(products);
    multiplier.issue(w, tile, products, first_slab, lane);
    // A barrier tells only two rounds apart, so the other warpgroup must not look past slots that are not yet full.
    Ring<STAGES> ahead = multiplier.ring;
#pragma unroll 1
    for (int slot = 0; slot < w.adds_residual * RESIDUAL_SLOTS; ++slot, ahead.next())
      barrier_wait(w.barrier(FULL, ahead.slot), ahead.parity);
    if (ALTERNATE && unit + p.clusters < p.units) named_arrive(TURN_BARRIER + (group ^ 1), 256);
    if (NORMS) rows.finish(t);
    wgmma_wait<0>();
    multiplier.release_last(w, lane);
    pin(products);

    if (HAS_FACTORS) apply_factors(w, t, memory, round, rows, products, sums);
    const bool is_refilled = unit + p.clusters < p.units || (SPLITS && p.splits.value > 1);
    if (w.adds_residual) add_residual(w, multiplier.ring, sums, warp_row, lane, is_refilled);
    if (ALTERNATE) multiplier.skip_tile(w);
    if (SPLITS && p.splits.value > 1) gather(w, sums[0], memory, warp, lane);
    if (!finishes) continue;
    store_results(t, sums);
    if (!HALO && !WIDE && !NORMS && p.row_moments) store_row_moments(t, sums);
    if (!WIDE && !NORMS && p.channel_moments) store_channel_moments(t, sums, group, warp);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) product(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(RESIDUAL_SLOTS < STAGES);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Work work(p, __cvta_generic_to_shared(memory));
  constexpr int READERS = ALTERNATE ? 4 : 8;
  if (warp == 0 && elected()) prefetch_map(p.weight), prefetch_map(p.x);
  if (warp == 1) make_barriers<STAGES>(work.barrier(FULL, 0), 1);
  if (warp == 2) make_barriers<STAGES>(work.barrier(EMPTY, 0), READERS << p.paired);
  if (warp == 3 && SPLITS) make_barriers<8>(work.barrier(GATHERED, 0), 1);
  if (warp == 4 && HAS_FACTORS) make_barriers<2>(work.barrier(COLUMNS_READY, 0), 3);
  if (warp == 5 && HAS_FACTORS) make_barriers<1>(work.barrier(COLUMNS_USED, 0), READERS);
  if (warp == 3 && HALO) {
    make_barriers<PATCH_SLOTS>(work.barrier(LANDED, 0), 1);
    make_barriers<PATCH_SLOTS>(work.barrier(READY, 0), 3);
    make_barriers<PATCH_SLOTS>(work.barrier(USED, 0), READERS);
  }
  if (p.paired) cluster_meet();
  else __syncthreads();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(HALO ? 72 : 40));
    if (warp == 0 && elected()) feed(work);
    if (warp) norm_patches(work, memory, threadIdx.x - 32), prepare_columns(work, memory, threadIdx.x - 32);
    if (SPLITS && p.splits.value > 1) cluster_meet();  // the one in gather()
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(HALO ? 216 : 232));
    consume(work, memory, warp - 4, lane);
  }
}
