// The input of a stride-1 convolution, read once and not nine times, and normalised on its way in.
//
// A tile is 16 lines of 8 pixels. For each chunk of channels, its 18 x 10 patch of the input lands in shared memory,
// and every tap reads that patch from another start: wgmma swizzles by address, so it may start at any row, and its
// groups of 8 rows may be any distance apart. Meanwhile the feeding warpgroup's idle warps apply the group norm and
// SiLU to the next patch, in place. The height is a multiple of 16 and the width of 8. The depth is never split.

constexpr int PATCH_WIDTH = 10, PATCH_ROWS = 18 * PATCH_WIDTH;
static_assert(BM == 128 && PATCH_ROWS * 128 <= PATCH_SLOT_BYTES);

// Here p.line and p.lines count tiles.
INLINE int2 place(const Params& p, int row) { return {(row >> 7) % p.line * 8 + (row & 7), (row >> 7) / p.line * 16 + (row >> 3 & 15)}; }

struct Corner {
  int left, top, image;

  INLINE Corner(const Work& w, const Tile& tile) {
    const int index = w.loaded_row(tile) >> 7, line = index / w.p.line;
    left = index % w.p.line * 8, top = line % w.p.lines * 16, image = line / w.p.lines;
  }
};

INLINE uint32 patch_at(const Work& w, int index) { return w.shared + PATCHES + index * PATCH_SLOT_BYTES; }

INLINE void feed(const Work& w) {
  const Params& p = w.p;
  Ring<STAGES> ring;
  Ring<PATCH_SLOTS> patches;
  await_inputs();
  for (int unit = w.first; unit < p.units; unit += p.clusters) {
    const Tile tile = w.tile(unit);
    const Corner at(w, tile);
    const WeightLoader weights(w, tile);
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks.value; ++chunk, patches.next()) {
      const uint32 landed = w.barrier(LANDED, patches.slot);
      barrier_wait(w.barrier(USED, patches.slot), patches.parity ^ 1);
      barrier_expect(landed, PATCH_ROWS * 128);
      copy_box(patch_at(w, patches.slot), w.source(chunk), landed, w.source_channel(chunk), at.left - 1, at.top - 1, at.image);
#pragma unroll 1
      for (int tap = 0; tap < p.side * p.side; ++tap, ring.next()) {
        barrier_wait(w.barrier(EMPTY, ring.slot), ring.parity ^ 1);
        weights.fetch(w.depth(tap, chunk), ring.slot);
      }
    }
    if (w.adds_residual)
      w.fetch_residual(tile, ring, [&](uint32 to, uint32 full, int column) { copy_box(to, p.residual, full, column, at.left, at.top, at.image); });
  }
  if (p.paired) close_ring(w.barrier(EMPTY, 0), ring);
}

// 96 threads, each with 8 channels of every twelfth pixel. Padding stays zero, and so do channels past the last.
INLINE void norm_patches(const Work& w, char* memory, int thread) {
  const Params& p = w.p;
  if (!p.affine) return;
  constexpr int BATCH = 5;  // shared memory is slow to answer while the tensor cores read it
  const int piece = thread % 8, channels = p.channels + p.tail_channels;
  const float half = p.silu ? 0.5f : 1.0f;  // silu(2h) = h + h tanh(h)
  Ring<PATCH_SLOTS> patches;
  await_inputs();
  for (int unit = w.first; unit < p.units; unit += p.clusters) {
    const Corner at(w, w.tile(unit));
    uint32 inside = 0;
#pragma unroll
    for (int i = 0; i < PATCH_ROWS / 12; ++i) {
      const uint32 row = thread / 8 + 12 * i, y = at.top - 1 + row / PATCH_WIDTH, x = at.left - 1 + row % PATCH_WIDTH;
      inside |= (y < p.out_height && x < p.out_width) << i;
    }
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks.value; ++chunk, patches.next()) {
      const bool real = w.source_channel(chunk) + 8 * piece < (chunk < w.x_chunks ? p.channels : p.tail_channels);
      const float* from = p.affine + 2 * at.image * channels + (real ? w.channel(chunk) + 8 * piece : 0);
      float scale[8], shift[8];
      prefetch_l1(from + 64), prefetch_l1(from + channels + 64);
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const float4 a = *reinterpret_cast<const float4*>(from + i), b = *reinterpret_cast<const float4*>(from + channels + i);
        scale[i] = a.x * half, scale[i + 1] = a.y * half, scale[i + 2] = a.z * half, scale[i + 3] = a.w * half;
        shift[i] = b.x * half, shift[i + 1] = b.y * half, shift[i + 2] = b.z * half, shift[i + 3] = b.w * half;
      }
      char* patch = memory + PATCHES + patches.slot * PATCH_SLOT_BYTES;
      const uint32 wanted = real ? inside : 0;
      barrier_wait(w.barrier(LANDED, patches.slot), patches.parity);
#pragma unroll 1
      for (int first = 0; first < PATCH_ROWS / 12; first += BATCH) {
        uint4 values[BATCH];
        const auto address = [&](int i) {
          const int row = thread / 8 + 12 * (first + i);
          return reinterpret_cast<uint4*>(patch + row * 128 + ((piece ^ row) & 7) * 16);
        };
#pragma unroll
        for (int i = 0; i < BATCH; ++i) values[i] = *address(i);
#pragma unroll
        for (int i = 0; i < 4 * BATCH; ++i) {
          uint32& pair = (&values[i / 4].x)[i % 4];
          const int c = i % 4 * 2;
          float2 h = unpack(pair);
          h = {fmaf(h.x, scale[c], shift[c]), fmaf(h.y, scale[c + 1], shift[c + 1])};
          if (p.silu) h = {fmaf(h.x, fast_tanh(h.x), h.x), fmaf(h.y, fast_tanh(h.y), h.y)};
          pair = pack(h.x, h.y);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (wanted >> (first + i) & 1) *address(i) = values[i];
      }
      publish_to_async();
      __syncwarp();
      if (thread % 32 == 0) barrier_arrive(w.barrier(READY, patches.slot));
    }
  }
}

struct Multiplier {
  Ring<STAGES> ring;
  Ring<PATCH_SLOTS> patches;
  int last = 0, last_patch = 0;  // the slots whose products may still be running

  INLINE void skip_tile(const Work& w) {
    ring.skip(w.steps + w.adds_residual * RESIDUAL_SLOTS);
    patches.skip(w.p.chunks.value);
  }

  INLINE void issue(const Work& w, const Tile& tile, Sums& sums, int first_slab, int lane) {
    constexpr int LINE = PATCH_WIDTH * 128;
    int step = 0, tap = 0;
#pragma unroll 1
    do {  // a path around the loop would make ptxas wait after every wgmma
      const int2 offset = w.offset(tap, tile);
      const uint32 a = patch_at(w, patches.slot) + (8 * first_slab + offset.y) * LINE + offset.x * 128;
      if (tap == 0) barrier_wait(w.barrier(w.p.affine ? READY : LANDED, patches.slot), patches.parity);
      barrier_wait(w.barrier(FULL, ring.slot), ring.parity);
      multiply_slot(sums, operand_at(a, LINE), 8 * LINE, operand_at(w.slot(ring.slot)));
      if (step) w.release(last, lane);
      if (step && tap == 0 && lane == 0) barrier_arrive(w.barrier(USED, last_patch));
      last = ring.slot, last_patch = patches.slot;
      ring.next();
      if (++tap == w.p.side * w.p.side) tap = 0, patches.next();
    } while (++step < w.steps);
  }

  INLINE void release_last(const Work& w, int lane) {
    w.release(last, lane);
    if (lane == 0) barrier_arrive(w.barrier(USED, last_patch));
  }
};
