// The input of a linear layer, or of a convolution whose taps the copy engine gathers (im2col). It takes any shape.
// A tile's rows are consecutive pixels, and each slot of the ring has its input beside its weights.

// Which line of pixels, counted over all images, a row is in, and where along it.
INLINE int2 place(const Params& p, int row) { return {row % p.line, row / p.line}; }

// A block's steps through the depth, in runs of chunks that have one tap and one source.
struct Run {
  int tap, chunk, length, left;

  INLINE explicit Run(const Work& w) : tap(w.first_step / w.p.chunks), chunk(w.first_step % w.p.chunks), left(w.steps) { measure(w); }
  INLINE void measure(const Work& w) { length = min(left, (chunk < w.x_chunks ? w.x_chunks : int(w.p.chunks.value)) - chunk); }
  INLINE void next(const Work& w) {
    left -= length, chunk += length;
    if (chunk == w.p.chunks.value) chunk = 0, ++tap;
    measure(w);
  }
};

INLINE void feed(const Work& w) {
  const Params& p = w.p;
  Ring<STAGES> ring;
  int early = min(min(p.early, STAGES), Run(w).length);  // the slots that have their weights already
  for (int unit = w.first; unit < p.units; unit += p.clusters) {
    const Tile tile = w.tile(unit);
    const WeightLoader weights(w, tile);
    Run run(w);
#pragma unroll 1
    for (int slot = 0; slot < early; ++slot) weights.fetch(w.depth(run.tap, run.chunk) + 64 * slot, slot);
    const int row = w.loaded_row(tile), line = row / p.line, image = line / p.lines;
    const int left = row % p.line * p.stride - p.pad, top = line % p.lines * p.stride - p.pad;
    if (unit == w.first) await_inputs();
#pragma unroll 1
    for (; run.left; run.next(w)) {
      const TensorMap& source = w.source(run.chunk);
      const int2 tap = w.offset(run.tap, tile);
      const int first = w.source_channel(run.chunk), to_depth = w.depth(run.tap, run.chunk) - first;
#pragma unroll 1
      for (int channel = first; channel < first + 64 * run.length; channel += 64, ring.next()) {
        if (early) {
          --early;
        } else {
          barrier_wait(w.barrier(EMPTY, ring.slot), ring.parity ^ 1);
          weights.fetch(to_depth + channel, ring.slot);
        }
        const uint32 to = w.slot(ring.slot), full = w.barrier(FULL, ring.slot);
        if (IS_LINEAR || p.side == 1) copy_tile(to, source, full, channel, row);
        else copy_pixels(to, source, full, channel, left, top, image, tap.x, tap.y);
      }
    }
#pragma unroll
    for (int column = 0; column < BN; column += 64)
      if (ADDS) prefetch_tile(p.residual, tile.column + column, row);
    if (w.adds_residual)
      w.fetch_residual(tile, ring, [&](uint32 to, uint32 full, int column) { copy_tile(to, p.residual, full, column, row); });
  }
  if (p.paired) close_ring(w.barrier(EMPTY, 0), ring);
}

INLINE void norm_patches(const Work&, char*, int) {}

struct Multiplier {
  Ring<STAGES> ring;
  int last = 0;  // the slot whose products may still be running

  INLINE void skip_tile(const Work& w) { ring.skip(w.steps + w.adds_residual * RESIDUAL_SLOTS); }

  INLINE void issue(const Work& w, const Tile&, Products& sums, int first_slab, int lane) {
    int step = 0;
#pragma unroll 1
    do {  // a path around the loop would make ptxas wait after every wgmma
      const uint32 slot = w.slot(ring.slot);
      barrier_wait(w.barrier(FULL, ring.slot), ring.parity);
      multiply_slot(sums, operand_at(slot + first_slab * 8192), 8192, operand_at(slot + WEIGHTS));
      if (step) w.release(last, lane);
      last = ring.slot;
      ring.next();
    } while (++step < w.steps);
  }

  INLINE void release_last(const Work& w, int lane) { w.release(last, lane); }
};
