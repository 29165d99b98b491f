// What every kernel starts with. All of it is OpenCL C 1.2 with no extension.
//
//   THREADS  the size of a work group
//   HALF     activations are stored in 16 bits; arithmetic is always float
//   RAGGED   some count of channels is no multiple of 4, so quads are moved an element at a time
//   NVIDIA   the driver takes PTX, and its native functions are known to be exact enough
//   ROLLED   loops stay loops: CPU drivers take minutes over unrolled ones
//
// The activations' codes are defined too, under their names in capitals.

#define KERNEL kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#if ROLLED
#define UNROLL _Pragma("unroll 1")
#else
#define UNROLL _Pragma("unroll")
#endif
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// Long launches are cut up by a global offset, which get_group_id ignores.
#define GROUP ((int)(get_global_id(0) / THREADS))
#define THREAD ((int)get_local_id(0))
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)

// An address is a buffer and a byte offset. That needs neither sub-buffers nor null arguments.
#define READS(name) const global char *restrict name##_buffer, uint name##_offset
#define UPDATES(name) global char *name##_buffer, uint name##_offset
#define AT(type, name) ((global type *)(name##_buffer + name##_offset))
#define GIVEN(name) (name##_offset != 0xffffffffu)

#if NVIDIA
#define EXP2 native_exp2
#define DIVIDE native_divide
#else
#define EXP2 exp2
#define DIVIDE(a, b) ((a) / (b))
#endif
#define LOG2_E 1.44269504f

// Loading and widening are apart, so that a load can be in flight while other work goes on.
INLINE float4 widen_halves(uint2 bits) {
#if NVIDIA
  float a, b, c, d;
  __asm__("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
          : "=f"(a), "=f"(b) : "r"(bits.x));
  __asm__("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
          : "=f"(c), "=f"(d) : "r"(bits.y));
  return (float4)(a, b, c, d);
#else
  return vload_half4(0, (const private half *)&bits);
#endif
}

// An item is one stored activation, and a quad is four in a row.
#if HALF
typedef ushort item;
typedef uint2 quad;
#define QUAD(a, b, c, d) as_uint2((ushort4)(a, b, c, d))
#define widen widen_halves
#define load1(p) vload_half(0, (const global half *)(p))
#define store1(value, p) vstore_half(value, 0, (global half *)(p))
#define store_pair(value, p) vstorea_half2(value, 0, (global half *)(p))
#define store_quad(value, p) vstorea_half4(value, 0, (global half *)(p))
#else
typedef float item;
typedef float4 quad;
#define QUAD(a, b, c, d) (float4)(a, b, c, d)
#define widen(stored) (stored)
#define load1(p) (*(p))
#define store1(value, p) (*(p) = (value))
#define store_pair(value, p) (*(global float2 *)(p) = (value))
#define store_quad(value, p) (*(global float4 *)(p) = (value))
#endif

// These take how many elements are `left` in the row, at least one. The rest read as zero and are not written.
INLINE float4 load4(const global item *p, int left) {
#if RAGGED
  return (float4)(load1(p), left > 1 ? load1(p + 1) : 0.f, left > 2 ? load1(p + 2) : 0.f,
                  left > 3 ? load1(p + 3) : 0.f);
#else
  return widen(*(const global quad *)p);
#endif
}

INLINE float4 load_floats(const global float *p, int left) {
#if RAGGED
  return (float4)(p[0], left > 1 ? p[1] : 0.f, left > 2 ? p[2] : 0.f, left > 3 ? p[3] : 0.f);
#else
  return *(const global float4 *)p;
#endif
}

INLINE void store2(float2 value, global item *p, int left) {
#if RAGGED
  store1(value.x, p);
  if (left > 1) store1(value.y, p + 1);
#else
  store_pair(value, p);
#endif
}

INLINE void store4(float4 value, global item *p, int left) {
#if RAGGED
  store2(value.xy, p, left);
  if (left > 2) store2(value.zw, p + 2, left - 2);
#else
  store_quad(value, p);
#endif
}

// An operand that may be a view: its rows lie `stride` items apart. ROW_QUAD reads one of `channels` channels.
#define ROWS_OF(name) READS(name), int name##_stride
#define ROW_QUAD(name, row, c) load4(AT(item, name) + ((row) * name##_stride + (c)), channels - (c))

// Attention's bias, in rows of one float for each key. `divisor` turns it into the units of a plain product.
#define BIAS_ARGUMENTS READS(bias), int sharers, int table_stride, int head_stride, int query_stride, float divisor
#define BIAS(query, key) \
  (AT(float, bias)[image / sharers * table_stride + head * head_stride + (query) * query_stride + (key)] * divisor)

INLINE float4 splat(float value) { return (float4)(value); }
INLINE float total(float4 v) { return (v.x + v.y) + (v.z + v.w); }

// The sum of `value` over each run of `lanes` threads, in a fixed order. `shared` holds THREADS floats.
INLINE float sum_over(int lanes, float value, local float *shared) {
  SYNC;
  shared[THREAD] = value;
  SYNC;
  float sum = 0.f;
  EACH(i, lanes) sum += shared[THREAD / lanes * lanes + i];
  return sum;
}
