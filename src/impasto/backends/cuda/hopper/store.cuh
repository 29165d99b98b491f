// A tile's last steps: the activation or the rotation of heads, and the way to memory.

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
  const int first = column_at(p, t.tile, 0);
  if (!HEAD_AND_HALF && first >= p.v_start) return;
  const uint32* gains = reinterpret_cast<const uint32*>(first < p.k_start ? p.q_gain : p.k_gain) + t.lane % 4;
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

// A thread stores pieces of 16 bytes, each of one row and one chunk of 32 columns. Of the blocks from FIRST to END come
// SHRINK times fewer columns.
template <int SHRINK, int FIRST = 0, int END = BLOCKS>
struct Pieces {
  static constexpr int OUT_BLOCKS = (END - FIRST) / SHRINK, CHUNKS = (OUT_BLOCKS + 3) / 4, COUNT = SLABS * CHUNKS;
  const Lane& t;

  INLINE int columns() const { return uint32(t.p.columns) / SHRINK; }
  INLINE int column(int i) const { return uint32(column_at(t.p, t.tile, 8 * FIRST)) / SHRINK + 8 * (t.lane % 4) + i % CHUNKS * 32; }
  INLINE bool exists(int i, int half) const {
    return i % CHUNKS * 4 + t.lane % 4 < OUT_BLOCKS && column(i) < columns() && t.row(i / CHUNKS, half) < t.p.rows;
  }
  INLINE const uint16* in(const uint16* matrix, int i, int half) const {
    return matrix + t.out_row(i / CHUNKS, half) * columns() + column(0) + i % CHUNKS * 32;
  }
};

// A wide product's residual goes from memory to the thread that stores the same piece, and is added after the rounding.
// Through the ring it would hold up the next tile. Pieces are asked for as the sums leave their registers.
struct Residual {
  using All = Pieces<1>;
  uint4 pieces[All::COUNT][2];

  // How many pairs of pieces there is room for once so many chunks are staged.
  INLINE static int room(int staged) { return min(max(staged, 2 * staged + (168 - SLABS * BN / 2) / 8), All::COUNT); }

  INLINE void request(const Lane& t, int staged) {
    const All all{t};
#pragma unroll
    for (int i = staged ? 2 * room(staged - 1) : 0; ADDS && i < 2 * room(staged); ++i)
      pieces[i / 2][i % 2] = load_if(all.exists(i / 2, i % 2), all.in(t.p.added, i / 2, i % 2));
  }

  INLINE uint4 added_to(uint4 a, int i, int half) const {
    if (!ADDS) return a;
    const uint4 b = pieces[i][half];
    return {add_pairs(a.x, b.x), add_pairs(a.y, b.y), add_pairs(a.z, b.z), add_pairs(a.w, b.w)};
  }
};

// Passes through shared memory to turn a thread's 4 bytes of a row into 16. `word(slab, half, block)` gives those 4
// bytes. A chunk leaves while the next is staged.
template <int SHRINK, int FIRST = 0, int END = BLOCKS, class Word>
INLINE void store(const Lane& t, Word word) {
  using All = Pieces<SHRINK, FIRST, END>;
  const All all{t};
  uint4 pieces[All::COUNT][2];
  Residual residual;
  residual.request(t, 0);
#pragma unroll
  for (int i = 0; i <= All::COUNT; ++i) {
    if (i < All::COUNT) {
      const int slab = i / All::CHUNKS, first = i % All::CHUNKS * 4;
#pragma unroll
      for (int block = first; block < min(first + 4, All::OUT_BLOCKS); ++block) {
        const uint32 upper = word(slab, 0, FIRST + block), lower = word(slab, 1, FIRST + block);
        if (block == first) __syncwarp();
        store_fragment(t.fragment(block), upper, lower);
      }
      __syncwarp();
      pieces[i][0] = t.piece(0), pieces[i][1] = t.piece(1);
      residual.request(t, i + 1);
    }
#pragma unroll
    for (int half = 0; half < 2 && i; ++half)
      store_if(all.exists(i - 1, half), all.in(t.p.out, i - 1, half), residual.added_to(pieces[i - 1][half], i - 1, half));
  }
}

template <int FIRST = 0, int END = BLOCKS>
INLINE void store_plain(const Lane& t, const Sums& sums) {
  store<1, FIRST, END>(t, [&](int slab, int half, int block) {
    const float* two = &sums[slab][4 * block + 2 * half];
    return pack(activate(two[0]), activate(two[1]));
  });
}

// A value's gate is in the next block.
template <int SHRINK = 2>  // a template, so that the thin tile need not compile it
INLINE void store_gated(const Lane& t, const Sums& sums) {
  store<SHRINK>(t, [&](int slab, int half, int block) {
    const auto gated = [&](int i) { return sums[slab][i] * gating(sums[slab][i + 4]); };
    return pack(gated(8 * block + 2 * half), gated(8 * block + 2 * half + 1));
  });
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

INLINE void store_results(const Lane& t, Sums& sums) {
  if constexpr (BN == 8) {
    store_thin(t, sums);
  } else if constexpr (HEAD_AND_HALF) {
    store_plain<16>(t, sums);  // v leaves first, which makes room for the rotations
    rotate_heads(t, sums);
    store_plain<0, 16>(t, sums);
  } else {
    if (ROTATES) rotate_heads(t, sums);
    if (HALO || HAS_GATE || ROTATES || ADDS || !(SWIGLU || t.p.gated)) store_plain(t, sums);
    else store_gated(t, sums);
  }
}
