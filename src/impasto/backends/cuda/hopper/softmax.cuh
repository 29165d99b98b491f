// What the attention kernels share: their parameters, and a softmax that sees BN keys at a time.

struct Params {  // mirrored in attention.py
  TensorMap q, k, v, out;
  int queries, keys;
  float scale;  // with log2(e)
};

constexpr int RUNS = (HEAD + 63) / 64;  // of 64 columns
constexpr int Q_RUN = GROUPS * 64 * 128, KEY_RUN = BN * 128;

using Scores = float[BN / 2];
using Shares = uint32[BN / 16][4];
using Mixed = float[HEAD / 2];

template <int N>
INLINE void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

INLINE void issue_scores(Scores& scores, uint64 q, uint64 k) {
  wgmma_begin();
  first_scores(scores, q, k);
#pragma unroll
  for (int i = 1; i < (HEAD + 15) / 16; ++i)
    more_scores(scores, q + i / 4 * Q_RUN / 16 + i % 4 * 2, k + i / 4 * KEY_RUN / 16 + i % 4 * 2);
  wgmma_commit();
}

INLINE void issue_mix(Mixed& out, const Shares& shares, uint32 values) {
  pin(out);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < BN / 16; ++i) mix_values(out, shares[i], operand_at(values, 1024, KEY_RUN) + i * 128);
  wgmma_commit();
}

// A thread has parts of two rows, 8 apart.
struct Softmax {
  float most[2] = {-1e30f, -1e30f}, total[2] = {}, decay[2];

  // Replaces the scores by their exponentials. `left` counts the keys from this block on.
  INLINE void take(Scores& scores, float scale, int left, int lane) {
    if (left < BN) {
#pragma unroll
      for (int i = 0; i < BN / 2; ++i)
        if (i / 4 * 8 + i % 2 >= left - lane % 4 * 2) scores[i] = -3e38f;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < BN / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      float higher = fmaxf(even, odd);
      higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 1));
      higher = fmaxf(most[row], scale * fmaxf(higher, __shfl_xor_sync(~0u, higher, 2)));
      decay[row] = fast_exp2(most[row] - higher);
      most[row] = higher, total[row] *= decay[row];
    }
#pragma unroll
    for (int i = 0; i < BN / 4; ++i) {
      float* two = scores + 2 * i;
      two[0] = fast_exp2(fmaf(two[0], scale, -most[i % 2])), two[1] = fast_exp2(fmaf(two[1], scale, -most[i % 2]));
      total[i % 2] += two[0] + two[1];
    }
  }

  // Makes `out` and `shares` ready for the block that was taken last.
  INLINE void prepare(Mixed& out, Shares& shares, const Scores& scores) const {
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) out[i] *= decay[i / 2 % 2];
#pragma unroll
    for (int i = 0; i < BN / 4; ++i) shares[i / 4][i % 4] = pack(scores[2 * i], scores[2 * i + 1]);
  }

  // A warp's result leaves through `rows`, the place of its queries.
  INLINE void store(const Mixed& out, const Params& p, uint32 rows, int column, int query, int lane) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      total[row] += __shfl_xor_sync(~0u, total[row], 1);
      total[row] = __fdividef(1.0f, total[row] + __shfl_xor_sync(~0u, total[row], 2));
    }
#pragma unroll
    for (int i = 0; i < HEAD / 8; ++i) {
      const float* four = out + 4 * i;
      store_fragment(rows + i / 8 * Q_RUN + lane % 16 * 128 + ((i ^ lane) & 7) * 16,
                     pack(four[0] * total[0], four[1] * total[0]), pack(four[2] * total[1], four[3] * total[1]));
    }
    publish_to_async();
    __syncwarp();
    if (lane == 0) {
#pragma unroll
      for (int run = 0; run < RUNS; ++run) store_box(rows + run * Q_RUN, p.out, column + 64 * run, blockIdx.y, query, blockIdx.z);
      await_stores();
    }
  }
};
