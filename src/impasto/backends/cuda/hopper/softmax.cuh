// What the attention kernels share: their parameters, and a softmax that sees a block of keys at a time.

struct Params {  // mirrored in attention.py
  TensorMap q, k, v, out;
  int queries, keys, heads;
  int whole;  // attention.cu: the blocks before those that are halved
  float scale;  // with log2(e)
  Schedule schedule;  // persistent_attention.cu
};

constexpr int RUNS = (HEAD + 63) / 64;  // of 64 columns
constexpr int Q_RUN = GROUPS * 64 * 128, KEY_RUN = BN * 128;

template <int KEYS>
using Scores = float[KEYS / 2];
template <int KEYS>
using Shares = uint32[KEYS / 16][4];
using Mixed = float[HEAD / 2];

template <int N>
INLINE void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

template <int N, class Descriptor>
INLINE void issue_scores(float (&scores)[N], Descriptor q, uint64 k) {
  wgmma_begin();
  first_scores(scores, q, k);
#pragma unroll
  for (int i = 1; i < (HEAD + 15) / 16; ++i)
    more_scores(scores, q + i / 4 * Q_RUN / 16 + i % 4 * 2, k + i / 4 * KEY_RUN / 16 + i % 4 * 2);
  wgmma_commit();
}

template <int SUMS, int N>
INLINE void issue_mix(float (&out)[SUMS], const uint32 (&shares)[N][4], uint32 values) {
  pin(out);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < N; ++i) mix_values(out, shares[i], operand_at(values, 1024, KEY_RUN) + i * 128);
  wgmma_commit();
}

// `left` counts the keys from this block on.
template <int N>
INLINE void mask(float (&scores)[N], int left, int lane) {
  if (left >= 2 * N) return;
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i / 4 * 8 + i % 2 >= left - lane % 4 * 2) scores[i] = -3e38f;
}

template <int N>
INLINE void narrow(uint32 (&shares)[N / 8][4], const float (&scores)[N]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) shares[i / 4][i % 4] = pack(scores[2 * i], scores[2 * i + 1]);
}

// A thread has parts of two rows, 8 apart. Exponentials are taken of the differences from `most`.
struct Softmax {
  float most[2] = {-1e30f, -1e30f}, total[2] = {}, decay[2], sum[2];

  // Raises `most` to these scores. What is mixed so far must then be rescaled.
  template <int N>
  INLINE void raise(const float (&scores)[N], float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4 + 2 * row; i < N; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      float higher = fmaxf(even, odd);
      higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, 1));
      raise_to(row, scale * fmaxf(higher, __shfl_xor_sync(~0u, higher, 2)));
    }
  }

  INLINE void raise_to(int row, float level) {
    const float higher = fmaxf(most[row], level);
    decay[row] = fast_exp2(most[row] - higher);
    most[row] = higher, total[row] *= decay[row];
  }

  INLINE void rescale(Mixed& out) const {
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) out[i] *= decay[i / 2 % 2];
  }

  // In place. Their `sum` counts once it is committed.
  template <int N>
  INLINE void exponentiate(float (&scores)[N], float scale) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      float* two = scores + 2 * i;
      two[0] = fast_exp2(fmaf(two[0], scale, -most[i % 2])), two[1] = fast_exp2(fmaf(two[1], scale, -most[i % 2]));
      sum[i % 2] = i < 2 ? two[0] + two[1] : sum[i % 2] + (two[0] + two[1]);
    }
  }

  INLINE bool overflows() const { return !(sum[0] + sum[1] < 60000.0f); }
  INLINE void commit() { total[0] += sum[0], total[1] += sum[1]; }

  // For a thread that has the same rows and other keys to `merge`. A thread's places are APART apart.
  template <int APART>
  INLINE void save(const Mixed& out, float4* place) const {
    place[0] = {most[0], most[1], total[0], total[1]};
#pragma unroll
    for (int i = 0; i < HEAD / 2; i += 4) place[APART * (1 + i / 4)] = {out[i], out[i + 1], out[i + 2], out[i + 3]};
  }

  template <int APART>
  INLINE void merge(Mixed& out, const float4* place) {
    const float4 other = place[0];
    raise_to(0, other.x), raise_to(1, other.y);
    rescale(out);
    const float upper = fast_exp2(other.x - most[0]), lower = fast_exp2(other.y - most[1]);
    total[0] += upper * other.z, total[1] += lower * other.w;
#pragma unroll
    for (int i = 0; i < HEAD / 2; i += 4) {
      const float4 part = place[APART * (1 + i / 4)];
      out[i] += upper * part.x, out[i + 1] += upper * part.y, out[i + 2] += lower * part.z, out[i + 3] += lower * part.w;
    }
  }

  // A warp's result leaves through `rows`, the place of its queries.
  INLINE void store(const Mixed& out, const Params& p, uint32 rows, int column, int head, int query, int image, int lane) {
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
    if (elected()) {
#pragma unroll
      for (int run = 0; run < RUNS; ++run) store_box(rows + run * Q_RUN, p.out, column + 64 * run, head, query, image);
      await_stores();
    }
  }
};
