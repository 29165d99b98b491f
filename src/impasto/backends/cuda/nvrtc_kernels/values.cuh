// Runs of LANES channels, read and written whole and worked on in float32.
// The includer defines BF16 and F16 as 0 or 1, THREADS, and LANES, which divides every count of channels.

using uint32 = unsigned int;
using int64 = long long;

#if BF16 || F16
using Stored = unsigned short;
#else
using Stored = float;
#endif

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(unsigned short bits) {
  return F16 ? from_half(bits) : __uint_as_float(uint32(bits) << 16);
}

__device__ inline void narrow(float value, float& to) { to = value; }
__device__ inline void narrow(float value, unsigned short& to) {
  const uint32 bits = __float_as_uint(value);  // cards before the RTX 30 have no instruction for bfloat16
  to = F16 ? to_half(value) : value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename T>
struct alignas(LANES == 1 ? sizeof(T) : 16) Run {
  T at[LANES];
};
using Values = Run<float>;

#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)

template <typename T>
__device__ inline Values load(const T* from) {
  const Run<T> run = *reinterpret_cast<const Run<T>*>(from);
  Values values;
  EACH_LANE values.at[lane] = widen(run.at[lane]);
  return values;
}

__device__ inline void store(Stored* to, const Values& values) {
  Run<Stored> run;
  EACH_LANE narrow(values.at[lane], run.at[lane]);
  *reinterpret_cast<Run<Stored>*>(to) = run;
}

// The channels of x, then those of tail.
struct Joined {
  const Stored *x, *tail;
  uint32 split, channels, x_stride, tail_stride;

  __device__ const Stored* at(int64 row, uint32 channel) const {
    return channel < split ? x + row * x_stride + channel : tail + row * tail_stride + (channel - split);
  }
};

__device__ inline float warp_sum(float value) {
  for (int apart = 16; apart; apart /= 2) value += __shfl_xor_sync(~0u, value, apart);
  return value;
}
