// One draw of normal noise from Philox4x32-10, as sampling/noise.py defines it. A thread makes one element.
// Each step rounds as NumPy's does, so only the sine's last bit can differ.

struct Params {
  float* out;
  unsigned long long seed;
  unsigned draw, count;
};

extern "C" __global__ void __launch_bounds__(THREADS) philox_normal(const Params p) {
  const unsigned element = blockIdx.x * THREADS + threadIdx.x;
  if (element >= p.count) return;
  unsigned c0 = p.draw, c1 = 0, c2 = element, c3 = 0, k0 = p.seed, k1 = p.seed >> 32;
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    const unsigned long long first = 0xD2511F53ull * c0, second = 0xCD9E8D57ull * c2;
    c0 = (second >> 32) ^ c1 ^ k0, c1 = second;
    c2 = (first >> 32) ^ c3 ^ k1, c3 = first;
  }
  const float radius = sqrtf(float(-2 * log((c0 + 0.5) * 0x1p-32)));
  const float angle = (float(c1) + 0.5f) * float(6.283185307179586 * 0x1p-32);
  p.out[element] = radius * float(sin(double(angle)));
}
