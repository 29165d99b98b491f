// What a multiplying thread does to its sums before and after the products.

// One multiplying thread's view of a tile.
struct Lane {
  const Params& p;
  Tile tile;
  int lane, first_row;  // first_row: of this thread, in slab 0
  char* staging;

  INLINE int row(int slab, int half) const { return first_row + 64 * slab + 8 * half; }

  INLINE int64 out_row(int slab, int half) const {
    if (WIDE || (!HALO && p.side != 2)) return row(slab, half);
    const int2 at = place(p, row(slab, half));
    if (p.side != 2) return at.y * p.out_width + at.x;
    return (2 * at.y + (tile.phase >> 1)) * 2 * p.out_width + 2 * at.x + (tile.phase & 1);
  }

  // Where 8 columns of a staged row lie. The XOR keeps both ways of walking the rows free of bank conflicts.
  INLINE char* staged(int row, int block) const { return staging + row * 64 + ((block ^ row >> 1) & 3) * 16; }
  INLINE uint32 fragment(int block) const { return __cvta_generic_to_shared(staged(lane % 16, block)); }
  INLINE uint4& piece(int half) const { return *reinterpret_cast<uint4*>(staged(lane / 4 + 8 * half, lane % 4)); }

  // Two columns of each block. Columns past the last repeat it: they are never stored.
  INLINE int column_of(int block) const { return (BN == 8 ? 0 : min(tile.column + 8 * block, p.columns - 8)) + 2 * (lane % 4); }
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
  const bool normed = !HALO && !WIDE && p.norm_moments;
  float spread[SLABS][2];
  if (normed) row_variances(t, spread);
#pragma unroll
  for (int i = 0; i < SLABS * 2; ++i) {
    scale[i / 2][i % 2] = normed ? rsqrtf(spread[i / 2][i % 2]) : 1.0f;
    spread[i / 2][i % 2] = normed ? spread[i / 2][i % 2] * scale[i / 2][i % 2] : 1.0f;
  }
  if (!p.bias) {
    clear(sums);
  } else {
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const float2 bias = t.pair_of(p.bias, block);
#pragma unroll
      for (int i = 0; i < SLABS * 2; ++i) {
        float* two = &sums[i / 2][4 * block + i % 2 * 2];
        two[0] = bias.x * spread[i / 2][i % 2], two[1] = bias.y * spread[i / 2][i % 2];
      }
    }
  }
  if (!WIDE && p.image_bias) {
#pragma unroll
    for (int i = 0; i < SLABS * 2; ++i) {
      const int image = min(t.row(i / 2, i % 2), p.rows - 1) / p.pixels;
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block) {
        const float2 bias = t.pair_of(p.image_bias + image * p.bias_stride, block);
        sums[i / 2][4 * block + i % 2 * 2] += bias.x, sums[i / 2][4 * block + i % 2 * 2 + 1] += bias.y;
      }
    }
  }
}

// What 1 in each row of the products is worth. The columns' scales and biases are fetched for `widen` meanwhile.
INLINE void load_worths(const Lane& t, float (&worth)[SLABS][2]) {
  const Params& p = t.p;
  if (t.lane <= BN / 8) prefetch_l1(p.scales + min(t.tile.column + 8 * t.lane, p.columns - 1));
  if (p.bias && t.lane <= BN / 16) prefetch_l1(p.bias + min(t.tile.column + 16 * t.lane, p.columns - 1));
#pragma unroll
  for (int i = 0; i < SLABS * 2; ++i) worth[i / 2][i % 2] = p.x_scale[min(t.row(i / 2, i % 2), p.rows - 1)];
}

// From products of bytes to the sums that 16-bit operands would give.
INLINE void widen(const Lane& t, const Products& products, Sums& sums, const float (&worth)[SLABS][2], bool biased) {
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) {
    const float2 scale = *reinterpret_cast<const float2*>(t.p.scales + t.column_of(block));
    const float2 bias = biased ? t.pair_of(t.p.bias, block) : float2{0, 0};
#pragma unroll
    for (int i = 0; i < SLABS * 2; ++i) {
      const int at = 4 * block + i % 2 * 2;
      sums[i / 2][at] = fmaf(float(products[i / 2][at]) * worth[i / 2][i % 2], scale.x, bias.x);
      sums[i / 2][at + 1] = fmaf(float(products[i / 2][at + 1]) * worth[i / 2][i % 2], scale.y, bias.y);
    }
  }
}

// What `start` will read for this thread's next tile.
INLINE void prefetch_start(const Lane& t, const Tile& next) {
  const Params& p = t.p;
  if (p.bias && t.lane <= BN / 16) prefetch_l1(p.bias + min(next.column + 16 * t.lane, p.columns - 1));
  if (HALO || WIDE || !p.norm_moments) return;
  const int slots = (p.channels + 63) / 64;
#pragma unroll
  for (int i = 0; i < SLABS * 2; ++i) {
    const int64 row = min(t.row(i / 2, i % 2) - t.tile.row + next.row, p.rows - 1);
    for (int slot = t.lane % 4 * 4; slot < slots + 3; slot += 16) prefetch_l1(p.norm_moments + row * slots + min(slot, slots - 1));
  }
}

INLINE int image_of(const Lane& t, int slab, int half) { return min(t.row(slab, half), t.p.rows - 1) / t.p.pixels; }

INLINE void prefetch_gate(const Lane& t) {
  const uint16* gates = t.p.gate + image_of(t, 0, 0) * t.p.bias_stride;
  if (t.lane <= BN / 16) prefetch_l1(gates + min(t.tile.column + 16 * t.lane, t.p.columns - 1));
}

// An image at a time, since a thread's rows are nearly always of one. Where the depth is split, each part is gated.
INLINE void apply_gate(const Lane& t, Sums& sums) {
#pragma unroll 1
  for (int image = image_of(t, 0, 0); image <= image_of(t, SLABS - 1, 1); ++image) {
    const uint32* pairs = reinterpret_cast<const uint32*>(t.p.gate + image * t.p.bias_stride + t.tile.column) + t.lane % 4;
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const float2 gate = unpack(8 * block < t.p.columns - t.tile.column ? pairs[4 * block] : 0);
#pragma unroll
      for (int i = 0; i < SLABS * 2; ++i) {
        float* two = &sums[i / 2][4 * block + i % 2 * 2];
        if (image_of(t, i / 2, i % 2) == image) two[0] *= gate.x, two[1] *= gate.y;
      }
    }
  }
}

// `ring` is at the residual's first slot, and all its slots are full.
INLINE void add_residual(const Work& w, Ring<STAGES>& ring, Sums& sums, int warp_row, int lane) {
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
      publish_to_async();  // without it, the copy that refills the slot can overtake the reads above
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

INLINE float activate(float x) {
  if (GELU) return gelu(x);
  if (SWIGLU) return fmaf(0.5f * x, fast_tanh(0.5f * x), 0.5f * x);
  return GELU_TANH ? fmaf(0.5f * x, fast_tanh(x * fmaf(x * x, 0.0356774081f, 0.797884561f)), 0.5f * x) : x;
}

INLINE float gating(float x) { return SWIGLU || GELU_TANH ? activate(x) : gelu(x); }

// The RMS norm and rotation of heads of 128 columns, if the tile is in q or k. Four threads hold a row, each whole pairs.
INLINE void rotate_heads(const Lane& t, Sums& sums) {
  constexpr int HEADS = BN / 128;
  const Params& p = t.p;
  if (t.tile.column >= p.v_start) return;
  const uint32* gains = reinterpret_cast<const uint32*>(t.tile.column < p.k_start ? p.q_gain : p.k_gain) + t.lane % 4;
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    float2 turns[2][16], factors[HEADS + !HEADS];  // x for the upper row and y for the lower
#pragma unroll
    for (int i = 0; i < 32; ++i)
      turns[i / 16][i % 16] = p.rotations[int64(t.row(slab, i / 16) % p.pixels) * 64 + i % 16 * 4 + t.lane % 4];
#pragma unroll
    for (int head = 0; head < HEADS; ++head) {
      float2 squares = {0, 0};
#pragma unroll
      for (int block = 0; block < 16; ++block) {
        const float* four = &sums[slab][64 * head + 4 * block];
        squares.x = fmaf(four[0], four[0], fmaf(four[1], four[1], squares.x));
        squares.y = fmaf(four[2], four[2], fmaf(four[3], four[3], squares.y));
      }
      squares = quad_sum(squares);
      factors[head] = {rsqrtf(fmaf(squares.x, 1.0f / 128, p.eps)), rsqrtf(fmaf(squares.y, 1.0f / 128, p.eps))};
    }
#pragma unroll
    for (int block = 0; block < 16; ++block) {
      const float2 stored = unpack(gains[4 * block]), gain = {stored.x + p.gain_offset, stored.y + p.gain_offset};
#pragma unroll
      for (int i = 0; i < 2 * HEADS; ++i) {
        float* two = &sums[slab][i / 2 * 64 + 4 * block + i % 2 * 2];
        const float factor = i % 2 ? factors[i / 2].y : factors[i / 2].x;
        const float a = two[0] * factor * gain.x, b = two[1] * factor * gain.y;
        const float2 turn = turns[i % 2][block];
        two[0] = a * turn.x - b * turn.y, two[1] = a * turn.y + b * turn.x;
      }
    }
  }
}

// Passes through shared memory to turn a thread's 4 bytes of a row into 16.
// `word(slab, half, block)` gives those 4 bytes. SHRINK is how many times fewer than 16-bit sums they come to.
template <int SHRINK, class Word>
INLINE void store(const Lane& t, Word word) {
  constexpr int OUT_BLOCKS = BLOCKS / SHRINK;
  const Params& p = t.p;
  const int columns = uint32(p.columns) / SHRINK, first = uint32(t.tile.column) / SHRINK + 8 * (t.lane % 4);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    uint4 pieces[OUT_BLOCKS / 4 + 1][2];  // all are asked for before the first is waited for
#pragma unroll
    for (int block = 0; block < OUT_BLOCKS; ++block) {
      const uint32 upper = word(slab, 0, block), lower = word(slab, 1, block);
      if (block % 4 == 0) __syncwarp();
      store_fragment(t.fragment(block), upper, lower);
      if (block % 4 != 3 && block != OUT_BLOCKS - 1) continue;
      __syncwarp();
      pieces[block / 4][0] = t.piece(0), pieces[block / 4][1] = t.piece(1);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4* row = reinterpret_cast<uint4*>(p.out + t.out_row(slab, half) * columns + first);
#pragma unroll
      for (int chunk = 0; chunk < (OUT_BLOCKS + 3) / 4; ++chunk)
        if (4 * chunk + t.lane % 4 < OUT_BLOCKS && first + 32 * chunk < columns && t.row(slab, half) < p.rows)
          row[4 * chunk] = pieces[chunk][half];
    }
  }
}

INLINE void store_plain(const Lane& t, const Sums& sums, const float (&scale)[SLABS][2]) {
  const auto word = [&](int slab, int half, int block) {
    const float* two = &sums[slab][4 * block + 2 * half];
    return pack(activate(two[0] * scale[slab][half]), activate(two[1] * scale[slab][half]));
  };
  store<1>(t, word);
}

// A value's gate is in the next block.
INLINE void store_gated(const Lane& t, const Sums& sums, const float (&scale)[SLABS][2]) {
  const auto word = [&](int slab, int half, int block) {
    const auto gated = [&](int i) { return sums[slab][i] * scale[slab][half] * gating(sums[slab][i + 4] * scale[slab][half]); };
    return pack(gated(8 * block + 2 * half), gated(8 * block + 2 * half + 1));
  };
  store<2>(t, word);
}

// Fewer than 8 columns: a network's last convolution.
INLINE void store_thin(const Lane& t, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < SLABS * 4; ++i) {
    const int column = 2 * (t.lane % 4) + i % 2;
    if (column < t.p.columns && t.row(i / 4, i / 2 % 2) < t.p.rows)
      t.p.out[t.out_row(i / 4, i / 2 % 2) * t.p.columns + column] = pack(sums[i / 4][i % 4], 0);
  }
}
