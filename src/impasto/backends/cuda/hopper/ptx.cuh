// Hopper's instructions as functions. NVRTC has no headers, so 16-bit numbers are handled as pairs in a uint32.
// The includer defines BF16 as 0 or 1, and puts divisor.cuh after this.
//
// Give a starting value to whatever a loop carries, even if its first round does not use it. Otherwise ptxas can take
// the last round's value for this round's, and a ring then releases the wrong slot and hangs. The tests check the PTX.

using uint16 = unsigned short;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;

#define INLINE __device__ __forceinline__

struct alignas(64) TensorMap {
  uint64 opaque[16];
};

INLINE uint32 pack(float low, float high) {
  uint32 pair;
  if (BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Four e4m3 numbers. What is too large for them becomes the largest.
INLINE uint32 pack_fp8(float a, float b, float c, float d) {
  uint32 four;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h};}"
      : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

INLINE float2 unpack(uint32 pair) {
  if (BF16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  float2 both;
  asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(both.x), "=f"(both.y) : "r"(pair));
  return both;
}

INLINE uint32 add_pairs(uint32 a, uint32 b) {
  if (BF16) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Programmatic dependent launch: nothing in the arena may be touched before this returns.
INLINE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// True in one lane of the warp. Behind any other test, ptxas wraps each copy in a loop over the lanes.
INLINE bool elected() {
  uint32 one;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(one));
  return one;
}

INLINE uint32 cluster_rank() {
  uint32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

INLINE uint32 in_block(uint32 address, uint32 rank) {
  uint32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

INLINE void cluster_sync() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// This one orders nothing but what `publish_barriers` did, and so does not wait for memory.
INLINE void cluster_meet() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

INLINE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Whether `mine` holds in any of the threads.
INLINE bool named_any(int id, int threads, bool mine) {
  uint32 any;
  asm volatile("{.reg .pred in, out; setp.ne.u32 in, %3, 0; bar.red.or.pred out, %1, %2, in; selp.u32 %0, 1, 0, out;}"
               : "=r"(any) : "r"(id), "r"(threads), "r"(uint32(mine)) : "memory");
  return __any_sync(~0u, any);  // tells the compiler that the warp agrees
}

INLINE void barrier_init(uint32 barrier, uint32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void barrier_expect(uint32 barrier, uint32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// `barrier` is an address in the cluster's window, which includes this block's own addresses.
INLINE void barrier_arrive(uint32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void barrier_wait(uint32 barrier, uint32 parity) {
  asm volatile(
      "{.reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN;}" ::"r"(barrier), "r"(parity) : "memory");
}

// A place in a ring of slots, and the parity of its barriers' round.
template <int SLOTS>
struct Ring {
  int slot = 0, parity = 0;

  INLINE void next() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
  INLINE void skip(uint32 steps) {
    parity ^= (slot + steps) / SLOTS & 1;
    slot = (slot + steps) % SLOTS;
  }
};

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
INLINE void prefetch_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

INLINE void copy_tile(uint32 to, const TensorMap& map, uint32 barrier, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(column), "r"(row) : "memory");
}

INLINE void prefetch_tile(const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row) : "memory");
}

// The tile arrives at the same address in both blocks of a pair, and counts towards each one's barrier.
INLINE void copy_tile_to_pair(uint32 to, const TensorMap& map, uint32 barrier, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(column), "r"(row), "h"(uint16(3)) : "memory");
}

// Consecutive output pixels' inputs for one tap, starting at the window whose corner is (left, top). Padding is zeros.
INLINE void copy_pixels(uint32 to, const TensorMap& map, uint32 barrier, int channel, int left, int top, int image,
                        uint16 across, uint16 down) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(channel), "r"(left), "r"(top), "r"(image), "h"(across), "h"(down)
               : "memory");
}

INLINE void copy_box(uint32 to, const TensorMap& map, uint32 barrier, int a, int b, int c, int d) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

INLINE void copy_box_to_pair(uint32 to, const TensorMap& map, uint32 barrier, int a, int b, int c, int d) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b), "r"(c), "r"(d), "h"(uint16(3)) : "memory");
}

// What lies outside the tensor is left out. The source may be reused or freed after `await_stores`.
INLINE void store_box(uint32 from, const TensorMap& map, int a, int b, int c, int d) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               ::"r"(from), "l"(&map), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
INLINE void await_stores() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Orders this thread's plain accesses to shared memory before those of the copy engine and the tensor cores.
INLINE void publish_to_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Lanes that each made a barrier would do so one after another, and each behind a fence.
template <int COUNT>
INLINE void make_barriers(uint32 first, uint32 arrivals) {
  if (!elected()) return;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) barrier_init(first + 8 * i, arrivals);
  publish_barriers();
}

// The whole block calls this first. It makes the barriers of a ring that so many warpgroups read, and awaits the inputs.
template <int SLOTS>
INLINE void open_ring(uint32 full, uint32 empty, int groups, int warp, bool paired = false) {
  if (warp < 2) make_barriers<SLOTS>(warp ? empty : full, warp ? 4 * groups << paired : 1);
  if (paired) cluster_meet();
  else __syncthreads();
  await_inputs();
  release_next_kernel();
}

// A block of a pair must outlast its partner's signals, so its feeder ends by waiting until all slots are empty.
template <int SLOTS>
INLINE void close_ring(uint32 empty, Ring<SLOTS> ring) {
#pragma unroll 1
  for (int i = 0; i < SLOTS; ++i, ring.next()) barrier_wait(empty + 8 * ring.slot, ring.parity ^ 1);
}

// Describes rows of 128 bytes with the 128-byte swizzle to wgmma. Groups of 8 rows are `groups` bytes apart; in a
// transposed operand, runs of 64 columns are `runs` bytes apart. Adding 1 moves on by 16 bytes.
INLINE uint64 operand_at(uint32 address, int groups = 1024, int runs = 16) {
  return uint64((address & 0x3ffff) >> 4) | uint64(runs >> 4) << 16 | uint64(groups >> 4) << 32 | uint64(1) << 62;
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of an accumulator across the asynchronous instructions.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

// An `if` would become a branch, across which nothing is scheduled, with the address worked out again behind it.
INLINE void store_if(bool wanted, const void* address, uint4 v) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}"
               ::"r"(uint32(wanted)), "l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

INLINE uint4 load_if(bool wanted, const void* address) {
  uint4 v = {};
  asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%5];}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "r"(uint32(wanted)), "l"(address) : "memory");
  return v;
}

INLINE void store_fragment(uint32 address, uint32 upper, uint32 lower) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(upper), "r"(lower) : "memory");
}

INLINE void load_fragments(uint32 address, uint32 (&pairs)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
}

// The 16 bytes count towards `barrier`, which is in the same block as `address`.
INLINE void send_remote(uint32 address, const float* four, uint32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier) : "memory");
}

INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
