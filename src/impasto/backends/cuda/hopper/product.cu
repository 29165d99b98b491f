// Linear layers and convolutions: out[rows, columns] = a[rows, depth] * weight[columns, depth]^T, summed in float32.
//
// One warpgroup feeds a ring of STAGES slots through the copy engine, 64 elements of depth a slot; for a convolution the
// engine gathers the taps and pads with zeros. Two more warpgroups multiply, each holding SLABS slabs of 64 x BN sums.
//   Together (ALTERNATE 0) they share one tile, which suits a product of about one tile per processor.
//   Alternating, each has tiles of its own, and one's epilogue hides behind the other's products.
// A cluster of blocks either shares each weight tile (`paired`) or divides the depth of one tile (`splits`).
//
// Bias, image bias and residual are the sums' starting values, so their latency hides behind the ring's first fill.
// Weights do not depend on the kernel before, so their first slots are filled while it is still running.
// All sums have a fixed order. Channel counts are multiples of 8. `out` may be `residual`.
//
// The includer defines BN, SLABS, ALTERNATE, STAGES, BF16, and wgmma() for that BN.

struct Params {  // mirrored in product.py
  TensorMap x, tail, weight;
  uint16* out;
  const uint16 *bias, *image_bias, *residual;
  const float2* norm_moments;  // if set, rows are divided by their deviation; the weights hold the rest of the norm
  float2* row_moments;
  float* channel_moments;
  const char* upcoming;
  int upcoming_lines;
  int rows, columns, channels, tail_channels;
  int side, stride, pad, out_height, out_width;  // side: 1 for a linear layer, 3, or 2 for a folded upsampler
  int bias_stride, gated, paired, splits;
  int down, across, down_first;  // tiles (pairs of them if paired); tiles per phase; which index runs fastest
  float eps;
};

constexpr int BM = 64 * SLABS * (ALTERNATE ? 1 : 2);
constexpr int BLOCKS = BN / 8;  // a thread holds two columns of each block of 8, in two rows 8 apart
constexpr int A_BYTES = BM * 128, SLOT_BYTES = A_BYTES + BN * 128;
constexpr int STAGING_BYTES = 1024;  // per warp: 16 rows of 32 columns
constexpr int STAGING = STAGES * SLOT_BYTES, FULL = STAGING + 8 * STAGING_BYTES, EMPTY = FULL + 8 * STAGES;
constexpr int TURN_BARRIER = 1, GROUP_BARRIER = 3;  // two of each

using Sums = float[SLABS][BN / 2];

struct Tile {
  int row, column, phase;
};

struct Ring {
  int slot = 0, parity = 0;

  INLINE void next() {
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }
  INLINE void skip(int steps) {
    parity ^= (slot + steps) / STAGES & 1;
    slot = (slot + steps) % STAGES;
  }
};

// This block's share of the product.
struct Work {
  const Params& p;
  int rank, first, stride, units;
  int x_chunks, chunks, first_step, steps;

  INLINE explicit Work(const Params& params) : p(params), rank(cluster_rank()) {
    const int blocks = p.paired ? 2 : p.splits;
    first = blockIdx.x / blocks, stride = gridDim.x / blocks;
    units = p.down * p.across * (p.side == 2 ? 4 : 1);
    x_chunks = (p.channels + 63) / 64, chunks = x_chunks + (p.tail_channels + 63) / 64;
    const int all = p.side * p.side * chunks, part = p.splits > 1 ? rank : 0;
    first_step = all * part / p.splits, steps = all * (part + 1) / p.splits - first_step;
  }

  INLINE Tile tile(int unit) const {
    const int wide = units / p.down;
    const int down = p.down_first ? unit % p.down : unit / wide, across = p.down_first ? unit / p.down : unit % wide;
    return {(p.paired ? 2 * down + rank : down) * BM, across % p.across * BN, across / p.across};
  }
};

// A position along the depth: a tap, and a chunk of 64 channels of x or of its tail.
struct Step {
  int tap, chunk;

  INLINE explicit Step(const Work& w) : tap(w.first_step / w.chunks), chunk(w.first_step % w.chunks) {}
  INLINE void next(const Work& w) {
    if (++chunk == w.chunks) chunk = 0, ++tap;
  }
};

INLINE void fetch_weights(const Work& w, const Tile& tile, const Step& step, uint32 shared, int slot) {
  const Params& p = w.p;
  const int channel = step.chunk < w.x_chunks ? 64 * step.chunk : p.channels + 64 * (step.chunk - w.x_chunks);
  const int depth = step.tap * (p.channels + p.tail_channels) + channel, row = tile.phase * p.columns + tile.column;
  const uint32 to = shared + slot * SLOT_BYTES + A_BYTES, full = shared + FULL + 8 * slot;
  barrier_expect(full, SLOT_BYTES);
  if (p.paired) copy_tile_to_pair(to + w.rank * BN * 64, p.weight, full, depth, row + w.rank * BN / 2);
  else copy_tile(to, p.weight, full, depth, row);
}

INLINE void feed(const Work& w, uint32 shared) {
  const Params& p = w.p;
  int early = min(STAGES, w.steps);
  {
    const Tile tile = w.tile(w.first);
    Step step(w);
#pragma unroll 1
    for (int slot = 0; slot < early; ++slot, step.next(w)) fetch_weights(w, tile, step, shared, slot);
  }
  await_inputs();
  Ring ring;
  for (int unit = w.first; unit < w.units; unit += w.stride, early = 0) {
    const Tile tile = w.tile(unit);
    const int row = tile.row < p.rows ? tile.row : 0;  // the last pair may have only one tile
    const int line = row / p.out_width, image = line / p.out_height;
    const int left = row % p.out_width * p.stride - p.pad, top = line % p.out_height * p.stride - p.pad;
    Step step(w);
#pragma unroll 1
    for (int done = 0; done < w.steps; ++done, step.next(w), ring.next()) {
      if (done >= early) {
        barrier_wait(shared + EMPTY + 8 * ring.slot, ring.parity ^ 1);
        fetch_weights(w, tile, step, shared, ring.slot);
      }
      const bool in_x = step.chunk < w.x_chunks;
      const TensorMap& map = in_x ? p.x : p.tail;
      const int channel = 64 * (in_x ? step.chunk : step.chunk - w.x_chunks);
      const uint32 to = shared + ring.slot * SLOT_BYTES, full = shared + FULL + 8 * ring.slot;
      if (p.side == 1) {
        copy_tile(to, map, full, channel, row);
      } else {
        const int down = p.side == 3 ? step.tap / 3 : step.tap / 2, across = step.tap - down * p.side;
        copy_pixels(to, map, full, channel, left, top, image, across + tile.phase % 2, down + tile.phase / 2);
      }
    }
  }
}

// One multiplying thread's view of a tile.
struct Lane {
  const Params& p;
  Tile tile;
  int lane, first_row;  // first_row: of this thread, in slab 0
  char* staging;

  INLINE int row(int slab, int half) const { return first_row + 64 * slab + 8 * half; }

  // Where 8 columns of a staged row lie. The XOR keeps both ways of walking the rows free of bank conflicts.
  INLINE char* staged(int row, int block) const { return staging + row * 64 + ((block ^ row >> 1) & 3) * 16; }
  INLINE uint32 fragment(int block) const { return __cvta_generic_to_shared(staged(lane % 16, block)); }
  INLINE uint4& piece(int half) const { return *reinterpret_cast<uint4*>(staged(lane / 4 + 8 * half, lane % 4)); }

  // Two columns of each block. Columns past the last repeat it: they are never stored.
  INLINE float2 pair_of(const uint16* values, int block) const {
    const int column = min(tile.column + 8 * block, p.columns - 8) + 2 * (lane % 4);
    return unpack(*reinterpret_cast<const uint32*>(values + column));
  }
};

INLINE float2 quad_sum(float2 v) {
#pragma unroll
  for (int other = 1; other < 4; other *= 2)
    v = {v.x + __shfl_xor_sync(~0u, v.x, other), v.y + __shfl_xor_sync(~0u, v.y, other)};
  return v;
}

INLINE void clear(Sums& sums) {
#pragma unroll
  for (int i = 0; i < SLABS * BN / 2; ++i) sums[i / (BN / 2)][i % (BN / 2)] = 0;
}

INLINE void start_from_residual(const Lane& t, Sums& sums) {
  constexpr int CHUNKS = (BLOCKS + 3) / 4;
  uint4 pieces[SLABS][CHUNKS][2];
#pragma unroll
  for (int i = 0; i < SLABS * CHUNKS * 2; ++i) {
    const int slab = i / (2 * CHUNKS), chunk = i / 2 % CHUNKS, half = i % 2;
    const int column = min(t.tile.column + 32 * chunk + 8 * (t.lane % 4), t.p.columns - 8);
    const int64 row = min(t.row(slab, half), t.p.rows - 1);
    pieces[slab][chunk][half] = *reinterpret_cast<const uint4*>(t.p.residual + row * t.p.columns + column);
  }
#pragma unroll
  for (int i = 0; i < SLABS * BLOCKS; ++i) {
    const int slab = i / BLOCKS, block = i % BLOCKS;
    if (block % 4 == 0) {
      __syncwarp();
      t.piece(0) = pieces[slab][block / 4][0], t.piece(1) = pieces[slab][block / 4][1];
      __syncwarp();
    }
    uint32 upper, lower;
    load_fragment(t.fragment(block), upper, lower);
    float* four = &sums[slab][4 * block];
    four[0] = unpack(upper).x, four[1] = unpack(upper).y, four[2] = unpack(lower).x, four[3] = unpack(lower).y;
  }
}

INLINE void row_variances(const Lane& t, float (&variance)[SLABS][2]) {
  const int slots = (t.p.channels + 63) / 64;
  float2 total[SLABS * 2] = {};
#pragma unroll 1
  for (int first = t.lane % 4; first < slots; first += 20) {
#pragma unroll
    for (int i = 0; i < 5 * SLABS * 2; ++i) {
      const int slot = first + i % 5 * 4, which = i / 5;
      const int64 row = min(t.row(which / 2, which % 2), t.p.rows - 1);
      const float2 part = slot < slots ? t.p.norm_moments[row * slots + slot] : float2{0, 0};
      total[which].x += part.x, total[which].y += part.y;
    }
  }
  const float share = __frcp_rn(t.p.channels);
#pragma unroll
  for (int i = 0; i < SLABS * 2; ++i) {
    const float2 both = quad_sum(total[i]);
    variance[i / 2][i % 2] = fmaxf(both.y * share - both.x * share * both.x * share, 0.0f) + t.p.eps;
  }
}

// The sums are multiplied by `scale` at the end, so the bias goes in divided by it.
INLINE void start(const Lane& t, Sums& sums, float (&scale)[SLABS][2]) {
  const Params& p = t.p;
  float spread[SLABS][2];
  if (p.norm_moments) row_variances(t, spread);
#pragma unroll
  for (int i = 0; i < SLABS * 2; ++i) {
    scale[i / 2][i % 2] = p.norm_moments ? rsqrtf(spread[i / 2][i % 2]) : 1.0f;
    spread[i / 2][i % 2] = p.norm_moments ? spread[i / 2][i % 2] * scale[i / 2][i % 2] : 1.0f;
  }
  if (p.residual) start_from_residual(t, sums);
  else clear(sums);
  if (p.bias) {
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const float2 bias = t.pair_of(p.bias, block);
#pragma unroll
      for (int i = 0; i < SLABS * 2; ++i) {
        float* two = &sums[i / 2][4 * block + i % 2 * 2];
        two[0] += bias.x * spread[i / 2][i % 2], two[1] += bias.y * spread[i / 2][i % 2];
      }
    }
  }
  if (p.image_bias) {
#pragma unroll
    for (int i = 0; i < SLABS * 2; ++i) {
      const int image = min(t.row(i / 2, i % 2), p.rows - 1) / (p.out_height * p.out_width);
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block) {
        const float2 bias = t.pair_of(p.image_bias + image * p.bias_stride, block);
        sums[i / 2][4 * block + i % 2 * 2] += bias.x, sums[i / 2][4 * block + i % 2 * 2 + 1] += bias.y;
      }
    }
  }
}

INLINE void pin(Sums& sums) {
#pragma unroll
  for (int i = 0; i < SLABS * BN / 2; ++i) pin(sums[i / (BN / 2)][i % (BN / 2)]);
}

INLINE void multiply(const Work& w, Sums& sums, Ring& ring, uint32 shared, int group, int lane, bool hand_over) {
  const bool releases = lane < (w.p.paired ? 2 : 1);
  const uint32 empty = in_block(shared + EMPTY, w.p.paired ? lane % 2 : w.rank);
  int previous = 0, step = 0;
  pin(sums);
#pragma unroll 1
  do {  // a path around the loop would make ptxas wait after every wgmma
    const uint32 slot = shared + ring.slot * SLOT_BYTES;
    const uint64 a = operand_at(slot + (ALTERNATE ? 0 : group * SLABS * 8192)), b = operand_at(slot + A_BYTES);
    barrier_wait(shared + FULL + 8 * ring.slot, ring.parity);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4 * SLABS; ++i) wgmma(sums[i % SLABS], a + i % SLABS * 512 + i / SLABS * 2, b + i / SLABS * 2);
    wgmma_commit();
    wgmma_wait<1>();
    if (step && releases) barrier_arrive(empty + 8 * previous);
    previous = ring.slot;
    ring.next();
  } while (++step < w.steps);
  if (hand_over) named_arrive(TURN_BARRIER + (group ^ 1), 256);
  wgmma_wait<0>();
  if (releases) barrier_arrive(empty + 8 * previous);
  pin(sums);
}

// Each of the eight warps' rows is finished by one block of the cluster. The others send it their sums, into its ring.
INLINE int owner_of(int warp, int splits) { return warp * splits / 8; }

INLINE void gather(const Work& w, float (&sums)[BN / 2], char* memory, int warp, int lane) {
  const int splits = w.p.splits, owner = owner_of(warp, splits), first_owned = (8 * owner + splits - 1) / splits;
  char* inbox = memory + (warp - first_owned) * (splits - 1) * BN * 64 + lane * 16;
  cluster_sync();
  if (owner != w.rank) {
    const uint32 to = in_block(__cvta_generic_to_shared(inbox + (w.rank - (w.rank > owner)) * BN * 64), owner);
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) store_remote(to + block * 512, &sums[4 * block]);
  }
  cluster_sync();
  if (owner != w.rank) return;
#pragma unroll 1
  for (int other = 1; other < splits; ++other, inbox += BN * 64) {
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const float4 part = *reinterpret_cast<const float4*>(inbox + block * 512);
      float* four = &sums[4 * block];
      four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
    }
  }
}

// The tile's sums go in the first of the slots that its columns start, and zeros in the others.
INLINE void store_row_moments(const Lane& t, const Sums& sums) {
  const int slots = (t.p.columns + 63) / 64, first = t.tile.column / 64;
  const int end = t.tile.column + BN >= t.p.columns ? slots : (t.tile.column + BN) / 64;
#pragma unroll
  for (int i = 0; i < SLABS * 2; ++i) {
    float2 both = {0, 0};
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const float* two = &sums[i / 2][4 * block + i % 2 * 2];
      if (t.tile.column + 8 * block < t.p.columns)
        both = {both.x + (two[0] + two[1]), fmaf(two[0], two[0], fmaf(two[1], two[1], both.y))};
    }
    both = quad_sum(both);
    const int64 row = t.row(i / 2, i % 2);
    const int slot = first + t.lane % 4;
    if (row < t.p.rows && slot < end) t.p.row_moments[row * slots + slot] = slot == first ? both : float2{0, 0};
  }
}

// The warpgroup's sums go in its first slab's entry, and zeros in the other's. Both slabs are of one image.
INLINE void store_channel_moments(const Lane& t, const Sums& sums, int group, int warp) {
  float* mine = reinterpret_cast<float*>(t.staging);
  __syncwarp();
#pragma unroll
  for (int chunk = 0; chunk < (BLOCKS + 3) / 4; ++chunk) {
    float v[8] = {};  // four blocks' (sum, sum of squares)
#pragma unroll
    for (int i = 0; i < SLABS * 16; ++i) {
      if (16 * chunk + i % 16 >= BN / 2) continue;
      const float value = sums[i / 16][16 * chunk + i % 16];
      v[i % 16 / 4 * 2] += value, v[i % 16 / 4 * 2 + 1] += value * value;
    }
    // Eight lanes share the columns. At each exchange a lane keeps half of its values, so it takes 7 shuffles, not 24.
#pragma unroll
    for (int keep = 4; keep; keep /= 2) {
      const bool high = t.lane & 4 * keep;
#pragma unroll
      for (int i = 0; i < keep; ++i)
        v[i] = (high ? v[i + keep] : v[i]) + __shfl_xor_sync(~0u, high ? v[i] : v[i + keep], 4 * keep);
    }
    mine[32 * chunk + t.lane / 8 * 8 + t.lane % 4 * 2 + t.lane / 4 % 2] = v[0];
  }
  named_sync(GROUP_BARRIER + group, 128);
  const float* all = mine - warp % 4 * (STAGING_BYTES / 4);
  const int phases = t.p.side == 2 ? 4 : 1;
  float* entry = t.p.channel_moments + (int64(t.first_row / 64) * phases + t.tile.phase) * t.p.columns + t.tile.column;
#pragma unroll 1
  for (int i = warp % 4 * 32 + t.lane; i < min(BN, t.p.columns - t.tile.column) && t.first_row < t.p.rows; i += 128) {
    entry[i] = (all[i] + all[i + 256]) + (all[i + 512] + all[i + 768]);
    if (SLABS == 2) entry[phases * t.p.columns + i] = 0;
  }
  named_sync(GROUP_BARRIER + group, 128);
}

// Within 2.6e-5 of the erf form: an odd polynomial fitted inside the tanh, held where it would turn back.
INLINE float gelu(float x) {
  const float square = fminf(x * x, 49.0f);
  const float half = 0.5f * x;
  return fmaf(half, fast_tanh(x * fmaf(square, fmaf(square, -0.000351516846f, 0.0370056463f), 0.797507884f)), half);
}

// Passes through shared memory to turn a thread's two columns into eight, for 16-byte stores.
template <bool GATED>
INLINE void store(const Lane& t, const Sums& sums, const float (&scale)[SLABS][2]) {
  constexpr int OUT_BLOCKS = GATED ? BLOCKS / 2 : BLOCKS;
  const Params& p = t.p;
  const int columns = GATED ? p.columns / 2 : p.columns;
  const int first = (GATED ? t.tile.column / 2 : t.tile.column) + 8 * (t.lane % 4);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    uint16* rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int row = t.row(slab, half);
      if (p.side == 2) row = (row / p.out_width * 2 + t.tile.phase / 2) * 2 * p.out_width + row % p.out_width * 2 + t.tile.phase % 2;
      rows[half] = p.out + int64(row) * columns + first;
    }
#pragma unroll
    for (int block = 0; block < OUT_BLOCKS; ++block) {
      float v[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        v[i] = sums[slab][(GATED ? 8 : 4) * block + i] * scale[slab][i / 2];
        if (GATED) v[i] *= gelu(sums[slab][8 * block + 4 + i] * scale[slab][i / 2]);
      }
      if (block % 4 == 0) __syncwarp();
      store_fragment(t.fragment(block), pack(v[0], v[1]), pack(v[2], v[3]));
      if (block % 4 != 3 && block != OUT_BLOCKS - 1) continue;
      __syncwarp();
      const int column = block / 4 * 32;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 piece = t.piece(half);
        if (t.lane % 4 <= block % 4 && first + column < columns && t.row(slab, half) < p.rows)
          *reinterpret_cast<uint4*>(rows[half] + column) = piece;
      }
    }
  }
}

INLINE void consume(const Work& w, char* memory, int warp, int lane) {
  const Params& p = w.p;
  const uint32 shared = __cvta_generic_to_shared(memory);
  const int group = warp / 4, turns = ALTERNATE ? 2 : 1;
  const bool finishes = p.splits == 1 || owner_of(warp, p.splits) == w.rank;
  if (p.bias && lane < BN / 16) prefetch_l2(p.bias + min(w.tile(w.first).column + 16 * lane, p.columns - 1));
  await_inputs();
  release_next_kernel();

  Ring ring;
  if (ALTERNATE && group) ring.skip(w.steps);
  for (int unit = w.first + (ALTERNATE ? group * w.stride : 0); unit < w.units; unit += turns * w.stride) {
    const Tile tile = w.tile(unit);
    const int first_row = tile.row + (ALTERNATE ? 0 : group * SLABS * 64) + warp % 4 * 16 + lane / 4;
    const Lane t{p, tile, lane, first_row, memory + STAGING + warp * STAGING_BYTES};
    Sums sums;
    float scale[SLABS][2];
    if (finishes) start(t, sums, scale);
    else clear(sums);

    if (ALTERNATE && unit != w.first) named_sync(TURN_BARRIER + group, 256);
    multiply(w, sums, ring, shared, group, lane, ALTERNATE && unit + w.stride < w.units);
    if (ALTERNATE) ring.skip(w.steps);
    if (!ALTERNATE && SLABS == 1 && p.splits > 1) gather(w, sums[0], memory, warp, lane);
    if (!finishes) continue;

    if (p.gated) store<true>(t, sums, scale);
    else store<false>(t, sums, scale);
    if (p.row_moments) store_row_moments(t, sums);
    if (p.channel_moments) store_channel_moments(t, sums, group, warp);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) product(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const uint32 shared = __cvta_generic_to_shared(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x == 0) prefetch_map(p.weight), prefetch_map(p.x);
  if (threadIdx.x < STAGES) {
    barrier_init(shared + FULL + 8 * threadIdx.x, 1);
    barrier_init(shared + EMPTY + 8 * threadIdx.x, (ALTERNATE ? 4 : 8) * (p.paired ? 2 : 1));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  const Work work(p);
  if (p.paired) cluster_sync();
  else __syncthreads();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) feed(work, shared);
    if (warp) {  // the idle warps pull the next product's weights from memory into L2
      await_inputs();
#pragma unroll 1
      for (int line = blockIdx.x * 96 + threadIdx.x - 32; line < p.upcoming_lines; line += gridDim.x * 96)
        prefetch_l2(p.upcoming + 128 * int64(line));
    }
    if (p.splits > 1) cluster_sync(), cluster_sync();
    if (p.paired) cluster_sync();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(work, memory, warp - 4, lane);
    if (p.paired) cluster_sync();  // the partner may still be signalling this block's barriers
  }
}
