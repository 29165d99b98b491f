// Arrays of float32, float16 or bfloat16, read and written as vectors of floats. Offsets count elements.
#pragma once

#include "simd.h"

namespace impasto {
namespace {

// The type is tested at each access. That branch is always predicted, and saves compiling every kernel three times.
struct Stored {
  IMPASTO_INLINE Index bytes(Index elements) const { return elements * (storage == Storage::f32 ? 4 : 2); }
  IMPASTO_INLINE Stored operator+(Index elements) const {
    return {static_cast<const char*>(data) + bytes(elements), storage};
  }

  const void* data;
  Storage storage;
};

typedef std::uint16_t UnalignedHalves __attribute__((vector_size(2 * kLanes), aligned(2)));

IMPASTO_INLINE HalfBits load_halves(Stored from, Index at) {
  return *reinterpret_cast<const UnalignedHalves*>(static_cast<const std::uint16_t*>(from.data) + at);
}

IMPASTO_INLINE Vec load(Stored from, Index at) {
  if (__builtin_expect(from.storage == Storage::f32, 1)) return load(static_cast<const float*>(from.data) + at);
  const HalfBits halves = load_halves(from, at);
  return from.storage == Storage::f16 ? from_f16(halves) : from_bf16(halves);
}

IMPASTO_INLINE void store(Stored to, Index at, Vec x) {
  void* const data = const_cast<void*>(to.data);
  if (__builtin_expect(to.storage == Storage::f32, 1)) return store(static_cast<float*>(data) + at, x);
  *reinterpret_cast<UnalignedHalves*>(static_cast<std::uint16_t*>(data) + at) =
      to.storage == Storage::f16 ? to_f16(x) : to_bf16(x);
}

IMPASTO_NOINLINE Vec load_few(Stored from, Index at, Index count) {
  if (count <= 0) return Vec{};
  const Vec raw = load_bytes((from + at).data, from.bytes(count));
  if (from.storage == Storage::f32) return raw;
  HalfBits halves;
  __builtin_memcpy(&halves, &raw, sizeof halves);
  return from.storage == Storage::f16 ? from_f16(halves) : from_bf16(halves);
}

IMPASTO_NOINLINE void store_few(Stored to, Index at, Vec x, Index count) {
  if (to.storage != Storage::f32) {
    const HalfBits halves = to.storage == Storage::f16 ? to_f16(x) : to_bf16(x);
    __builtin_memcpy(&x, &halves, sizeof halves);
  }
  store_bytes(const_cast<void*>((to + at).data), x, to.bytes(count));
}

// For the end of a row: these touch at most `count` elements, and missing lanes are zero.
IMPASTO_INLINE Vec load(Stored from, Index at, Index count) {
  return __builtin_expect(count >= kLanes, 1) ? load(from, at) : load_few(from, at, count);
}
IMPASTO_INLINE void store(Stored to, Index at, Vec x, Index count) {
  __builtin_expect(count >= kLanes, 1) ? store(to, at, x) : store_few(to, at, x, count);
}

// The row itself if it holds floats, else a copy in `scratch`, which has room for whole vectors.
IMPASTO_INLINE const float* as_floats(Stored row, Index count, float* scratch) {
  if (row.storage == Storage::f32) return static_cast<const float*>(row.data);
  for (Index at = 0; at < count; at += kLanes) store(scratch + at, load(row, at, count - at));
  return scratch;
}

// Null if the operand is not used.
IMPASTO_INLINE Stored row_of(const Rows& rows, Storage storage, Index image, Index pixel) {
  const Stored first{rows.data, storage};
  return rows.data ? first + (image * rows.image_stride + pixel * rows.stride) : first;
}

IMPASTO_INLINE void prefetch(Stored array, Index at, Index count) {
  for (Index line = 0; line < array.bytes(count); line += kLineBytes) prefetch(array.data, array.bytes(at) + line);
}

// For loops that do little but load: calls function(type), where `type.value` is the storage as a constant.
template <class Function>
IMPASTO_INLINE void with_constant(Storage storage, Function function) {
  switch (storage) {
    case Storage::f32:
      return function(std::integral_constant<Storage, Storage::f32>{});
    case Storage::f16:
      return function(std::integral_constant<Storage, Storage::f16>{});
    case Storage::bf16:
      return function(std::integral_constant<Storage, Storage::bf16>{});
  }
}

}  // namespace
}  // namespace impasto
