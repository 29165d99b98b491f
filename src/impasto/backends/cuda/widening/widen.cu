// out = decoded codes * row_scales + up * down^T, in float32 and rounded once.
//
// A block of threads takes TILE rows of 256 inputs. A thread takes 8 inputs of a few rows, which are one store each,
// and starts all their loads before it needs any. A LoRA's change is summed first, on tensor cores where there are
// such for the type, and waits in shared memory. Inputs are a multiple of TILE; with a LoRA, so are rows and rank.
//
// launch.py puts before this: DECODE, BLOCK_INPUTS, BLOCK_BYTES, HAS_GROUPS, HAS_ROW_SCALES, FLAT, TAPS, LORA, TILE and
// GATE_BLOCK; half.cuh and values.cuh; GRID; and decoders.cuh.

constexpr int WARPS = THREADS / 32, ROWS = TILE / WARPS, COLUMNS = 32 * LANES;
constexpr int PITCH = COLUMNS + 8;  // so that the rows that a warp writes at once lie in different banks

struct Params {
  const uint8 *codes, *groups;
  const float* row_scales;
  const Stored *up, *down;  // [rows, rank], and for each tensor of the stack [inputs, rank]
  const uint32* owners;     // which of those tensors each TILE rows belong to
  Stored* out;
  uint32 rows, inputs, rank;
  uint32 values;  // in a gated layer, the rows before those of the gate; otherwise 0
};

struct alignas(16) Words {
  uint32 at[4];
};

#if __CUDA_ARCH__ >= 800 && (BF16 || F16)

#if BF16
#define TYPE "bf16"
#else
#define TYPE "f16"
#endif

// Any order of the depth will do if both factors have it, so a thread's share of 32 ranks is one load.
INLINE void sum_changes(const Stored* up, const Stored* down, uint32 rank, float (*changes)[PITCH]) {
  const uint32 line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, first = threadIdx.x / 32 * 32;
  float sums[2][4][4] = {};
#pragma unroll 1
  for (uint32 depth = 8 * quarter; depth < rank; depth += 32) {
    Words a[4], b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = *reinterpret_cast<const Words*>(up + (8 * i + line) * rank + depth);
      b[i] = *reinterpret_cast<const Words*>(down + (first + 8 * i + line) * rank + depth);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int k = i / 8 * 2, m = i / 4 % 2, n = i % 4;
      asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[m][n][0]), "+f"(sums[m][n][1]), "+f"(sums[m][n][2]), "+f"(sums[m][n][3])
          : "r"(a[2 * m].at[k]), "r"(a[2 * m + 1].at[k]), "r"(a[2 * m].at[k + 1]), "r"(a[2 * m + 1].at[k + 1]),
            "r"(b[n].at[k]), "r"(b[n].at[k + 1]));
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float* pair = sums[i / 8][i % 4] + i / 4 % 2 * 2;
    *reinterpret_cast<float2*>(&changes[i / 4 * 8 + line][first + i % 4 * 8 + 2 * quarter]) = {pair[0], pair[1]};
  }
}

INLINE void store_run(Stored* to, const Values& values) {
  Words words;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(words.at[i]) : "f"(values.at[2 * i + 1]), "f"(values.at[2 * i]));
  *reinterpret_cast<Words*>(to) = words;
}

#else

INLINE void sum_changes(const Stored* up, const Stored* down, uint32 rank, float (*changes)[PITCH]) {
  float sums[TILE] = {};
  for (uint32 depth = 0; depth < rank; depth += LANES) {
    const Values b = load(down + threadIdx.x * rank + depth);
#pragma unroll
    for (int row = 0; row < TILE; ++row) {
      const Values a = load(up + row * rank + depth);
      EACH_LANE sums[row] += a.at[lane] * b.at[lane];
    }
  }
#pragma unroll
  for (int row = 0; row < TILE; ++row) changes[row][threadIdx.x] = sums[row];
}

INLINE void store_run(Stored* to, const Values& values) { store(to, values); }

#endif

// Rounding to the nearest bfloat16 would undo a weak LoRA. Each value goes up or down with the odds that make it right
// on average, by noise that depends only on its place.
INLINE void dither(Values& values, uint32 element) {
  uint32 noise = (element ^ element >> 15) * 0x2c1b3c6d;
  noise = (noise ^ noise >> 12) * 0x297a2d39;
  EACH_LANE {
    noise = noise * 0x915f77f5 + 0x6a09e667;
    values.at[lane] = __uint_as_float((__float_as_uint(values.at[lane]) + (noise >> 16)) & 0xffff0000);
  }
}

INLINE Values decoded(const Params& p, uint32 row, uint32 column) {
  const uint32 element = row * p.inputs + column;
  const uint32 detail = HAS_GROUPS ? p.groups[element / 16] : (FLAT ? element : column) % BLOCK_INPUTS;
  Values values = DECODE(p.codes + uint64(element / BLOCK_INPUTS) * BLOCK_BYTES, detail);
  if (HAS_ROW_SCALES) EACH_LANE values.at[lane] *= p.row_scales[row];
  return values;
}

// As packing.py lays them out: a gated layer's rows alternate in runs, and a filter's inputs come last.
INLINE void put(const Params& p, uint32 row, uint32 column, const Values& values) {
  if (p.values) {
    const uint32 is_gate = row >= p.values, own = row - is_gate * p.values;
    row = own + (own / GATE_BLOCK + is_gate) * GATE_BLOCK;
  }
  Stored* line = p.out + uint64(row) * p.inputs;
  if (TAPS == 1) return store_run(line + column, values);
  EACH_LANE narrow(values.at[lane], line[(column + lane) % TAPS * (p.inputs / TAPS) + (column + lane) / TAPS]);
}

#if LORA
#define BOUNDS THREADS, 3  // with a few registers fewer a third block fits, which takes a quarter off the time
#else
#define BOUNDS THREADS
#endif

extern "C" __global__ void __launch_bounds__(BOUNDS) widen_codes(const Params p) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  const uint32 top = blockIdx.y * TILE, left = blockIdx.x * COLUMNS;
  const uint32 row = threadIdx.x / 32 * ROWS, column = threadIdx.x % 32 * LANES;
#if LORA
  alignas(16) __shared__ float changes[TILE][PITCH];
  const Stored* down = p.down + (uint64(p.owners[blockIdx.y]) * p.inputs + left) * p.rank;
  if (left + threadIdx.x < p.inputs) sum_changes(p.up + uint64(top) * p.rank, down, p.rank, changes);
  __syncthreads();
#endif
  if (left + column >= p.inputs) return;

  Values values[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) values[i] = decoded(p, top + row + i < p.rows ? top + row + i : 0, left + column);
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
#if LORA
    const Values change = load(&changes[row + i][column]);
    EACH_LANE values[i].at[lane] += change.at[lane];
    if (BF16) dither(values[i], (top + row + i) * p.inputs + left + column);
#endif
    if (top + row + i < p.rows) put(p, top + row + i, left + column, values[i]);
  }
}
