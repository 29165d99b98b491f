// A product's parameters, and how its tiles and its depth are dealt out to blocks.

struct Params {  // mirrored in product.py
  TensorMap x, tail, weight, residual;
  uint16* out;
  const uint16 *bias, *image_bias, *gate;  // an image's row of either of the last two starts at image * bias_stride
  const uint16* added;  // with ADDS: the residual
  const float* affine;
  const float2* norm_moments;  // with NORMS: rows are divided by their deviation; the weights hold the rest of the norm
  float2* row_moments;
  float* channel_moments;
  const float *scales, *x_scale;  // with FP8 or INT8: one for each column, and one for each row
  int rows, columns, channels, tail_channels;
  int side, stride, pad, out_height, out_width;  // side: 1 for a linear layer, 3, or 2 for a folded upsampler
  int bias_stride, gated, silu, has_residual, paired, early;
  int units, clusters, down_first;  // a unit is a tile, or two if paired
  Divisor cluster, splits, chunks;
  Divisor inner, across;  // units along the index that runs fastest; tiles across one phase
  Divisor line, lines, pixels;  // places along a line, and lines in an image (see `place`); an image's rows
  float eps;
  const uint16 *q_gain, *k_gain;  // with ROTATES
  const float2* rotations;
  // With WIDE, tiles are numbered down bands that are `inner` tiles tall, and a last one of `last_inner`.
  Divisor band, last_inner;  // band: all the tiles in a whole one
  int whole_bands, tiles;
  int k_start, v_start;  // with ROTATES: their first columns, and what is added to the gains
  float gain_offset;
};

constexpr int BM = 64 * SLABS * (ALTERNATE ? 1 : 2);
constexpr bool IS_LINEAR = WIDE || NORMS || FP8 || INT8 || HAS_GATE;  // without these it may be either
constexpr bool SPLITS = !ALTERNATE && !HALO && SLABS == 1;  // whether a cluster can divide the depth
constexpr int BLOCKS = BN / 8;  // a thread holds two columns of each block of 8, in two rows 8 apart

// Shared memory: the ring, the patches of halo.cuh, each warp's staging area, the columns of factors.cuh, the barriers.
constexpr int TILE_BYTES = BM * 128;  // 64 columns of the input or of the residual
constexpr int WEIGHTS = HALO ? 0 : TILE_BYTES;  // where a slot's weights start
constexpr int SLOT_BYTES = WEIGHTS + BN * 128;
constexpr int PATCH_SLOTS = HALO ? 3 : 0, PATCH_SLOT_BYTES = 23 * 1024;
constexpr int STAGING_BYTES = 1024;  // 16 rows of 32 columns
constexpr int PATCHES = STAGES * SLOT_BYTES, STAGING = PATCHES + PATCH_SLOTS * PATCH_SLOT_BYTES;
constexpr int COLUMNS = STAGING + 8 * STAGING_BYTES;
constexpr int FULL = COLUMNS + 8 * BN, EMPTY = FULL + 8 * STAGES;
constexpr int LANDED = EMPTY + 8 * STAGES, READY = LANDED + 8 * PATCH_SLOTS, USED = READY + 8 * PATCH_SLOTS;
constexpr int GATHERED = USED + 8 * PATCH_SLOTS;  // one for each multiplying warp
constexpr int COLUMNS_READY = GATHERED + 64, COLUMNS_USED = COLUMNS_READY + 16;
constexpr int TURN_BARRIER = 1, GROUP_BARRIER = 3;  // named barriers, two of each

// Unless WIDE, the residual follows a tile's last weights through the ring, in chunks of 64 columns.
constexpr int RESIDUAL_CHUNKS = BN == 8 || WIDE ? 0 : (BN + 63) / 64;
constexpr int SLOT_CHUNKS = SLOT_BYTES >= 2 * TILE_BYTES ? SLOT_BYTES / TILE_BYTES : 1;
constexpr int RESIDUAL_SLOTS = (RESIDUAL_CHUNKS + SLOT_CHUNKS - 1) / SLOT_CHUNKS;

using Sums = float[SLABS][BN / 2];
#if INT8
using Products = int[SLABS][BN / 2];  // what the tensor cores add to
#else
using Products = Sums;
#endif

struct Tile {
  int row, column, phase;
  bool alone = false;  // its partner is in other columns, so they share no weights
};

// The fastest tile is a head and a half wide. With ROTATES it therefore holds one head of q or k, and half a head of v.
constexpr bool HEAD_AND_HALF = ROTATES && BN == 192;

INLINE int column_at(const Params& p, const Tile& tile, int offset) {
  if (!HEAD_AND_HALF) return tile.column + offset;
  const int third = uint32(tile.column) / 3;
  return offset < 128 ? 2 * third + offset : p.v_start + third + offset - 128;
}

// This block's share of the product.
struct Work {
  const Params& p;
  uint32 shared;
  int rank, first, x_chunks, first_step, steps;
  bool adds_residual;

  INLINE Work(const Params& params, uint32 memory) : p(params), shared(memory), rank(cluster_rank()) {
    const int all = p.side * p.side * p.chunks.value, part = p.paired ? 0 : rank;
    first = int(blockIdx.x) / p.cluster, x_chunks = (p.channels + 63) / 64;
    first_step = all * part / p.splits, steps = all * (part + 1) / p.splits - first_step;
    adds_residual = !WIDE && !NORMS && p.has_residual && part == 0;
  }

  INLINE Tile tile(int unit) const {
    if (WIDE) return tile_in_band(p.paired ? 2 * unit + rank : unit);
    const int fast = unit % p.inner, slow = unit / p.inner;
    const int down = p.down_first ? fast : slow, across = p.down_first ? slow : fast;
    return {(p.paired ? 2 * down + rank : down) * BM, across % p.across * BN, across / p.across};
  }

  // A pair takes two tiles in a row, also across the foot of a band, so an odd count of rows leaves no block idle.
  INLINE Tile tile_in_band(int index) const {
    if (index >= p.tiles) return {p.rows, 0, 0, true};
    const int band = index / p.band, within = index % p.band;
    const Divisor& tall = band < p.whole_bands ? p.inner : p.last_inner;
    const int down = within % tall;
    return {int(band * p.inner.value + down) * BM, within / tall * BN, 0, down == (rank ? 0 : tall.value - 1)};
  }

  // The last pair of blocks may have only one tile. The other block loads the first rows, and stores nothing.
  INLINE int loaded_row(const Tile& tile) const { return tile.row < p.rows ? tile.row : 0; }

  // A chunk is 64 channels of x, or after those of its tail.
  INLINE const TensorMap& source(int chunk) const { return chunk < x_chunks ? p.x : p.tail; }
  INLINE int source_channel(int chunk) const { return 64 * (chunk < x_chunks ? chunk : chunk - x_chunks); }
  INLINE int channel(int chunk) const { return source_channel(chunk) + (chunk < x_chunks ? 0 : p.channels); }

  INLINE uint32 slot(int index) const { return shared + index * SLOT_BYTES; }
  INLINE uint32 barrier(int kind, int index) const { return shared + kind + 8 * index; }

  // Where in the 3x3 window a tap lies.
  INLINE int2 offset(int tap, const Tile& tile) const {
    const int down = p.side == 3 ? tap * 11 >> 5 : tap >> 1;
    return {tap - down * p.side + (tile.phase & 1), down + (tile.phase >> 1)};
  }

  // Where among a row of the weights a chunk starts.
  INLINE int depth(int tap, int chunk) const { return tap * (p.channels + p.tail_channels) + channel(chunk); }

  template <class Copy>
  INLINE void fetch_residual(const Tile& tile, Ring<STAGES>& ring, Copy copy) const {
#pragma unroll
    for (int chunk = 0; chunk < RESIDUAL_CHUNKS; ++chunk) {
      const uint32 full = barrier(FULL, ring.slot);
      if (chunk % SLOT_CHUNKS == 0) {
        barrier_wait(barrier(EMPTY, ring.slot), ring.parity ^ 1);
        barrier_expect(full, min(SLOT_CHUNKS, RESIDUAL_CHUNKS - chunk) * TILE_BYTES);
      }
      copy(slot(ring.slot) + chunk % SLOT_CHUNKS * TILE_BYTES, full, tile.column + 64 * chunk);
      if ((chunk + 1) % SLOT_CHUNKS == 0 || chunk + 1 == RESIDUAL_CHUNKS) ring.next();
    }
  }

  // Each multiplying warp tells every block that fills the slot.
  INLINE void release(int index, int lane) const {
    if (lane <= p.paired) barrier_arrive(in_block(barrier(EMPTY, index), p.paired ? lane : rank));
  }
};

// Fetches one tile's weights. All that can be is worked out once: the feeder has few cycles for each slot.
struct WeightLoader {
  static constexpr int BOXES = HEAD_AND_HALF ? 3 : 2;  // a block alone has one, unless HEAD_AND_HALF
  const Work& w;
  int rows[BOXES];
  bool shares;

  INLINE WeightLoader(const Work& work, const Tile& tile) : w(work), shares(work.p.paired && !tile.alone) {
#pragma unroll
    for (int box = 0; box < BOXES; ++box) rows[box] = tile.phase * w.p.columns + column_at(w.p, tile, box * BN / BOXES);
  }

  INLINE void fetch(int depth, int slot) const {
    constexpr int BOX_BYTES = BN / BOXES * 128;
    const uint32 to = w.slot(slot) + WEIGHTS, full = w.barrier(FULL, slot);
    barrier_expect(full, SLOT_BYTES);
    if (shares) {
      copy_tile_to_pair(to + w.rank * BOX_BYTES, w.p.weight, full, depth, w.rank ? rows[1] : rows[0]);
      if (HEAD_AND_HALF && (depth >> 6 & 1) == w.rank) copy_tile_to_pair(to + 2 * BOX_BYTES, w.p.weight, full, depth, rows[BOXES - 1]);
      return;
    }
    copy_tile(to, w.p.weight, full, depth, rows[0]);
#pragma unroll
    for (int box = 1; box < BOXES; ++box)
      if (HEAD_AND_HALF || (WIDE && w.p.paired)) copy_tile(to + box * BOX_BYTES, w.p.weight, full, depth, rows[box]);
  }
};

// One slot's products. `a` is the first slab's operand, and the next slab's is `apart` bytes on.
INLINE void multiply_slot(Products& sums, uint64 a, int apart, uint64 b) {
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 4 * SLABS; ++i) wgmma(sums[i % SLABS], a + i % SLABS * apart / 16 + i / SLABS * 2, b + i / SLABS * 2);
  wgmma_commit();
  wgmma_wait<1>();
}
