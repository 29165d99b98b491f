// What turns a tile's products into the layer's results, where that is more than a bias: a factor for each row, and a
// factor and a term for each column.
//
// Beside the copy engine's traffic a load takes over a thousand cycles, so nothing is asked for when it is needed. The
// rows' factors wait in registers, and the feeding warpgroup's idle warps put the columns' in shared memory.

constexpr bool IN_BYTES = FP8 || INT8, HAS_FACTORS = IN_BYTES || HAS_GATE || NORMS;

INLINE bool is_in_one_image(const Params& p, const Tile& tile) { return image_at(p, tile.row) == image_at(p, tile.row + BM - 1); }

// 96 threads. A tile in one image gets its gate here too. Where the depth is split, the first part has the bias.
INLINE void prepare_columns(const Work& w, char* memory, int thread) {
  constexpr int EACH = (BN + 95) / 96;
  const Params& p = w.p;
  if (!HAS_FACTORS) return;
  if (HAS_GATE || !p.early) await_inputs();
  for (int unit = w.first, round = 0; unit < p.units; unit += p.clusters, ++round) {
    const Tile tile = w.tile(unit);
    const uint16* gates = HAS_GATE && is_in_one_image(p, tile) ? p.gate + image_at(p, tile.row) * p.bias_stride : nullptr;
    float2 own[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const int column = min(column_at(p, tile, thread + 96 * i), p.columns - 1);
      const float gate = gates ? unpack(gates[column]).x : 1, bias = p.bias && !w.first_step ? unpack(p.bias[column]).x : 0;
      own[i] = {IN_BYTES ? gate * p.scales[column] : gate, gate * bias};
    }
    barrier_wait(w.barrier(COLUMNS_USED, 0), round % 2 ^ 1);
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (thread + 96 * i < BN) reinterpret_cast<float2*>(memory + COLUMNS)[thread + 96 * i] = own[i];
    __syncwarp();
    if (thread % 32 == 0) barrier_arrive(w.barrier(COLUMNS_READY, round % 2));
  }
}

// The scales of rows of bytes, or the inverse deviations of rows that have yet to be normed.
struct RowFactors {
  static constexpr int ROWS = 2 * SLABS, HELD = 5;  // four lanes share a row's moments, so these cover 1280 channels
  float factors[ROWS];
  float2 moments[ROWS][HELD];

  INLINE static int64 row_of(const Lane& t, int i) { return min(t.row(i / 2, i % 2), t.p.rows - 1); }

  INLINE void request(const Lane& t) {
    const int slots = (t.p.channels + 63) / 64;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (IN_BYTES) factors[i] = t.p.x_scale[row_of(t, i)];
      const float2* own = t.p.norm_moments + row_of(t, i) * slots + t.lane % 4;
#pragma unroll
      for (int held = 0; held < HELD; ++held)
        moments[i][held] = NORMS && 4 * held + t.lane % 4 < slots ? own[4 * held] : float2{0, 0};
    }
  }

  INLINE void finish(const Lane& t) {
    const int slots = (t.p.channels + 63) / 64;
    const float share = __frcp_rn(t.p.channels);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      float2 both = moments[i][0];
      const auto add = [&](float2 part) { both.x += part.x, both.y += part.y; };
#pragma unroll
      for (int held = 1; held < HELD; ++held) add(moments[i][held]);
#pragma unroll 1
      for (int slot = 4 * HELD + t.lane % 4; slot < slots; slot += 4) add(t.p.norm_moments[row_of(t, i) * slots + slot]);
      both = quad_sum(both);
      factors[i] = rsqrtf(fmaxf(both.y * share - both.x * share * both.x * share, 0.0f) + t.p.eps);
    }
  }
};

// For a tile that lies in several images, an image at a time.
INLINE void apply_gates(const Lane& t, Sums& sums) {
  const Params& p = t.p;
#pragma unroll 1
  for (int image = image_at(p, t.row(0, 0)); image <= image_at(p, t.row(SLABS - 1, 1)); ++image) {
    const uint32* pairs = reinterpret_cast<const uint32*>(p.gate + image * p.bias_stride + t.tile.column) + t.lane % 4;
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const float2 gate = unpack(8 * block < p.columns - t.tile.column ? pairs[4 * block] : 0);
#pragma unroll
      for (int i = 0; i < SLABS * 2; ++i) {
        float* two = &sums[i / 2][4 * block + i % 2 * 2];
        if (image_at(p, t.row(i / 2, i % 2)) == image) two[0] *= gate.x, two[1] *= gate.y;
      }
    }
  }
}

// `round` counts this block's tiles. Odd ones have their own barrier, since alternating warpgroups see only every other.
INLINE void apply_factors(const Work& w, const Lane& t, const char* memory, int round, const RowFactors& rows,
                          const Products& products, Sums& sums) {
  const auto await_columns = [&] { barrier_wait(w.barrier(COLUMNS_READY, round & 1), round >> 1 & 1); };
  await_columns();
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) {
    const float4 two = reinterpret_cast<const float4*>(memory + COLUMNS)[4 * block + t.lane % 4];
#pragma unroll
    for (int i = 0; i < SLABS * 4; ++i) {
      const float product = products[i / 4][4 * block + i % 4], by_row = rows.factors[i / 2];
      const float by_column = i % 2 ? two.z : two.x, term = i % 2 ? two.w : two.y;
      sums[i / 4][4 * block + i % 4] = fmaf(IN_BYTES ? product * by_column : product, IN_BYTES || NORMS ? by_row : by_column, term);
    }
  }
  if (HEAD_AND_HALF) await_columns();  // its loop keeps ptxas from putting off the head's share and spilling its factors
  __syncwarp();
  if (t.lane == 0) barrier_arrive(w.barrier(COLUMNS_USED, 0));
  if (HAS_GATE && !is_in_one_image(w.p, t.tile)) apply_gates(t, sums);
}
