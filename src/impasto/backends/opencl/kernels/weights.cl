// Reading a product's weights, which lie as packing.py says. A line is one input at one tap, and a quad four outputs.
//
// FETCH loads a quad of a line, and WEIGHTS turns that into floats. They are apart, so that the load can be in flight
// while other work goes on. Both use the kernel's `weights` and `weight_quads`.

#if WEIGHT_BITS > 8

#if WEIGHT_BITS == 32
typedef float4 weight_quad;
#define widen_weights(stored) (stored)
#elif BFLOAT
typedef uint2 weight_quad;
INLINE float4 widen_weights(uint2 w) {
  return as_float4((uint4)(w.x << 16, w.x & 0xffff0000u, w.y << 16, w.y & 0xffff0000u));
}
#else
typedef uint2 weight_quad;
#define widen_weights widen_halves
#endif
#define FETCH(line, quad) weights[(line) * weight_quads + (quad)]
#define WEIGHTS(stored, line, quad) widen_weights(stored)

#else

// Quantised weights are in blocks of BLOCK_INPUTS lines and BLOCK_BYTES bytes, with HALVES float16 numbers from byte
// HALVES_AT on. FETCH takes the byte with a line's lowest bits. Many lines share the rest, so that is in the cache.
typedef uint weight_quad;
#define K_QUANT (BLOCK_INPUTS == 256)
#define BLOCK_OF(line, quad) (weights + ((ROW_PREFIX + (line) / BLOCK_INPUTS * BLOCK_BYTES) * weight_quads + (quad)))
#define FETCH(line, quad) BLOCK_OF(line, quad)[low_byte((line) % BLOCK_INPUTS) * weight_quads]
#define WEIGHTS(stored, line, quad) \
  decode(stored, weights + (quad), BLOCK_OF(line, quad), weight_quads, (line) % BLOCK_INPUTS)

INLINE int low_byte(int i) {
  if (WEIGHT_BITS == 8) return 2 * HALVES + i;
  if (!K_QUANT) return BLOCK_BYTES - 16 + i % 16;
  if (WEIGHT_BITS <= 3) return (WEIGHT_BITS == 2 ? 16 : 32) + i / 128 * 32 + i % 32;
  if (WEIGHT_BITS <= 5) return BLOCK_BYTES - 128 + i / 64 * 32 + i % 32;
  return i / 128 * 64 + i % 64;
}

// These work on the four outputs' bytes at once.
#define BYTE(at) block[(at) * step]
#define BITS(bytes, first, count) ((bytes) >> (first) & 0x01010101u * ((1 << (count)) - 1))
#define UNSIGNED(bytes) convert_float4(as_uchar4(bytes))
#define SIGNED(bytes) convert_float4(as_char4(bytes))
#define JOINED(high, low) upsample(as_uchar4(high), as_uchar4(low))
#define HALF_AT(at) widen_halves(as_uint2(JOINED(BYTE((at) + 1), BYTE(at))))

INLINE float4 decode(uint low, const global uint *row, const global uint *block, int step, int i) {
  if (ROW_PREFIX)
    return SIGNED(low) * as_float4(upsample(JOINED(row[3 * step], row[2 * step]), JOINED(row[step], row[0])));
  float4 scale = HALF_AT(HALVES_AT), origin = HALVES == 2 ? HALF_AT(HALVES_AT + 2) : splat(0.f);
  if (WEIGHT_BITS == 8) return SIGNED(low) * scale;

  const int run = i / 32, part = i / 16;
  uint code;
  if (!K_QUANT) {
    code = BITS(low, part * 4, 4) | (WEIGHT_BITS == 5 ? BITS(BYTE(2 * HALVES + i / 8), i % 8, 1) << 4 : 0);
  } else if (WEIGHT_BITS == 2) {
    code = BITS(low, run % 4 * 2, 2);
    scale *= UNSIGNED(BITS(BYTE(part), 0, 4));
    origin *= -UNSIGNED(BITS(BYTE(part), 4, 4));
  } else if (WEIGHT_BITS == 3) {
    code = BITS(low, run % 4 * 2, 2) | BITS(BYTE(i % 32), run, 1) << 2;
    const uint factor = BITS(BYTE(96 + part % 8), part / 8 * 4, 4) | BITS(BYTE(104 + part % 4), part / 4 * 2, 2) << 4;
    scale *= UNSIGNED(factor) - 32.f;
  } else if (WEIGHT_BITS == 6) {
    code = BITS(low, run / 2 % 2 * 4, 4) | BITS(BYTE(128 + run / 4 * 32 + i % 32), run % 4 * 2, 2) << 4;
    scale *= SIGNED(BYTE(192 + part));
  } else {
    code = BITS(low, run % 2 * 4, 4) | (WEIGHT_BITS == 5 ? BITS(BYTE(16 + i % 32), run, 1) << 4 : 0);
    const uint first = BYTE(4 + run % 4), second = BYTE(8 + run % 4), both = BYTE(12 + run % 4);
    scale *= UNSIGNED(run < 4 ? BITS(first, 0, 6) : BITS(both, 0, 4) | BITS(first, 6, 2) << 4);
    origin *= -UNSIGNED(run < 4 ? BITS(second, 0, 6) : BITS(both, 4, 4) | BITS(second, 6, 2) << 4);
  }
  return HALVES == 2 ? UNSIGNED(code) * scale + origin : (UNSIGNED(code) - (float)(1 << (WEIGHT_BITS - 1))) * scale;
}

#endif
