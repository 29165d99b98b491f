// What a multiplying thread adds to its sums, before and after the products, and the moments that it takes of them.

INLINE int image_at(const Params& p, int row) { return min(row, p.rows - 1) / p.pixels; }

// One multiplying thread's view of a tile.
struct Lane {
  const Params& p;
  Tile tile;
  int lane, first_row;  // first_row: of this thread, in slab 0
  char* staging;

  INLINE int row(int slab, int half) const { return first_row + 64 * slab + 8 * half; }

  INLINE int64 out_row(int slab, int half) const {
    if (IS_LINEAR || (!HALO && p.side != 2)) return row(slab, half);
    const int2 at = place(p, row(slab, half));
    if (p.side != 2) return at.y * p.out_width + at.x;
    return (2 * at.y + (tile.phase >> 1)) * 2 * p.out_width + 2 * at.x + (tile.phase & 1);
  }

  // Where 8 columns of a staged row lie. The XOR keeps both ways of walking the rows free of bank conflicts.
  INLINE char* staged(int row, int block) const { return staging + row * 64 + ((block ^ row >> 1) & 3) * 16; }
  INLINE uint32 fragment(int block) const { return __cvta_generic_to_shared(staged(lane % 16, block)); }
  INLINE uint4& piece(int half) const { return *reinterpret_cast<uint4*>(staged(lane / 4 + 8 * half, lane % 4)); }

  // Two columns of each block. Columns past the last repeat it: they are never stored.
  INLINE int column_of(int block) const {
    if (HEAD_AND_HALF) return column_at(p, tile, 8 * block) + 2 * (lane % 4);
    return (BN == 8 ? 0 : min(tile.column + 8 * block, p.columns - 8)) + 2 * (lane % 4);
  }
  INLINE float2 pair_of(const uint16* values, int block) const {
    return unpack(*reinterpret_cast<const uint32*>(values + column_of(block)));
  }
};

INLINE float2 quad_sum(float2 v) {
#pragma unroll
  for (int other = 1; other < 4; other *= 2)
    v = {v.x + __shfl_xor_sync(~0u, v.x, other), v.y + __shfl_xor_sync(~0u, v.y, other)};
  return v;
}

template <class Number>
INLINE void clear(Number (&sums)[SLABS][BN / 2]) {
#pragma unroll
  for (int i = 0; i < SLABS * BN / 2; ++i) sums[i / (BN / 2)][i % (BN / 2)] = 0;
}

INLINE void prefetch_bias(const Lane& t, const Tile& tile) {
  if (t.p.bias && t.lane <= BN / 16) prefetch_l1(t.p.bias + min(column_at(t.p, tile, 16 * t.lane), t.p.columns - 1));
}

INLINE void start_at_bias(const Lane& t, Sums& sums) {
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) {
    const float2 bias = t.pair_of(t.p.bias, block);
#pragma unroll
    for (int i = 0; i < SLABS * 2; ++i) sums[i / 2][4 * block + i % 2 * 2] = bias.x, sums[i / 2][4 * block + i % 2 * 2 + 1] = bias.y;
  }
}

INLINE void add_image_bias(const Lane& t, Sums& sums) {
#pragma unroll
  for (int i = 0; i < SLABS * 2; ++i) {
    const uint16* biases = t.p.image_bias + image_at(t.p, t.row(i / 2, i % 2)) * t.p.bias_stride;
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const float2 bias = t.pair_of(biases, block);
      sums[i / 2][4 * block + i % 2 * 2] += bias.x, sums[i / 2][4 * block + i % 2 * 2 + 1] += bias.y;
    }
  }
}

// `ring` is at the residual's first slot, and all its slots are full.
INLINE void add_residual(const Work& w, Ring<STAGES>& ring, Sums& sums, int warp_row, int lane, bool is_refilled) {
  const int row = warp_row + lane % 16;
#pragma unroll
  for (int block = 0; block < (RESIDUAL_CHUNKS ? BLOCKS : 0); block += 2) {
    const int chunk = block / 8;
    const uint32 at = w.slot(ring.slot) + chunk % SLOT_CHUNKS * TILE_BYTES + row * 128 + (((block + lane / 16) ^ row) & 7) * 16;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      uint32 pairs[4];
      load_fragments(at + slab * 8192, pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[slab][4 * block + 2 * i] += unpack(pairs[i]).x, sums[slab][4 * block + 2 * i + 1] += unpack(pairs[i]).y;
    }
    if ((block + 2) % (8 * SLOT_CHUNKS) == 0 || block + 2 == BLOCKS) {
      if (is_refilled) publish_to_async();  // without it, the copy that refills the slot can overtake the reads above
      __syncwarp();
      w.release(ring.slot, lane);
      ring.next();
    }
  }
}

// Each of the eight warps' rows is finished by one block of the cluster. The others send it their sums, into its ring.
INLINE int owner_of(int warp, int splits) { return warp * splits / 8; }

INLINE void gather(const Work& w, float (&sums)[BN / 2], char* memory, int warp, int lane) {
  const int splits = w.p.splits.value, owner = owner_of(warp, splits), first_owned = (8 * owner + splits - 1) / w.p.splits;
  char* inbox = memory + (warp - first_owned) * (splits - 1) * BN * 64 + lane * 16;
  const uint32 gathered = w.barrier(GATHERED, warp);
  cluster_meet();  // no block reads its ring any more
  if (owner != w.rank) {
    const uint32 to = in_block(__cvta_generic_to_shared(inbox + (w.rank - (w.rank > owner)) * BN * 64), owner);
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) send_remote(to + block * 512, &sums[4 * block], in_block(gathered, owner));
    return;
  }
  if (lane == 0) barrier_expect(gathered, (splits - 1) * BN * 64);
  barrier_wait(gathered, 0);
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
