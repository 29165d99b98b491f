// Enough of CUDA to run the basic kernels on the CPU. A block's threads are fibres that take turns at each barrier.
#include <math.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
#define rsqrtf(x) (1 / sqrtf(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __uint_as_float(x) __builtin_bit_cast(float, x)

static float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

#define __popc __builtin_popcount

static unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  const unsigned long long both = low | 1ull * high << 32;
  unsigned chosen = 0;
  for (int at = 0; at < 4; ++at) chosen |= (both >> 8 * (choices >> 4 * at & 7) & 255) << 8 * at;
  return chosen;
}

static struct { unsigned x, y, z; } threadIdx, blockIdx;
static ucontext_t scheduler, fibres[1024];
static bool waiting[1024];

static void __syncthreads() {
  waiting[threadIdx.x] = true;
  swapcontext(&fibres[threadIdx.x], &scheduler);
}

static float __shfl_xor_sync(unsigned, float value, int apart) {
  static float offered[1024];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ apart];
  __syncthreads();
  return value;
}

template <typename Params>
static void emulate(void (*kernel)(Params), Params params, unsigned threads, bool barriers, const unsigned* grid) {
  static char stacks[1024][16384];
  static void (*running)(Params);
  static Params given;
  running = kernel, given = params;
  const auto each_thread = [&](auto work) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) work(threadIdx.x);
  };
  for (unsigned block = 0; block < grid[0] * grid[1] * grid[2]; ++block) {
    blockIdx = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
    each_thread([&](unsigned thread) {
      if (!barriers) return kernel(params);
      getcontext(&fibres[thread]);
      fibres[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
      fibres[thread].uc_link = &scheduler;
      makecontext(&fibres[thread], [] { running(given); }, 0);
      waiting[thread] = true;
    });
    for (bool any = barriers; any;) {
      any = false;
      each_thread([&](unsigned thread) {
        if (!waiting[thread]) return;
        any = true, waiting[thread] = false;
        swapcontext(&scheduler, &fibres[thread]);
      });
    }
  }
}
