// The input of a linear layer, or of a convolution whose taps the copy engine gathers (im2col). It takes any shape.
// A tile's rows are consecutive pixels, and each slot of the ring has its input beside its weights.

// Which line of pixels, counted over all images, a row is in, and where along it.
INLINE int2 place(const Params& p, int row) { return {row % p.line, row / p.line}; }

struct Step {
  int tap, chunk;

  INLINE explicit Step(const Work& w) : tap(w.first_step / w.p.chunks), chunk(w.first_step % w.p.chunks) {}
  INLINE void next(const Work& w) {
    if (++chunk == w.p.chunks.value) chunk = 0, ++tap;
  }
};

INLINE void feed(const Work& w) {
  const Params& p = w.p;
  int early = min(min(p.early, STAGES), w.steps);
  Ring<STAGES> ring;
  for (int unit = w.first; unit < p.units; unit += p.clusters, early = 0) {
    const Tile tile = w.tile(unit);
    const int row = w.loaded_row(tile), line = row / p.line, image = line / p.lines;
    const int left = row % p.line * p.stride - p.pad, top = line % p.lines * p.stride - p.pad;
    Step step(w), ahead = step;
#pragma unroll 1
    for (int slot = 0; slot < early; ++slot, ahead.next(w)) w.fetch_weights(tile, ahead.tap, ahead.chunk, slot);
    if (unit == w.first) await_inputs();
#pragma unroll 1
    for (int done = 0; done < w.steps; ++done, step.next(w), ring.next()) {
      if (done >= early) {
        barrier_wait(w.barrier(EMPTY, ring.slot), ring.parity ^ 1);
        w.fetch_weights(tile, step.tap, step.chunk, ring.slot);
      }
      const uint32 to = w.slot(ring.slot), full = w.barrier(FULL, ring.slot);
      const int channel = w.source_channel(step.chunk);
      const int2 tap = w.offset(step.tap, tile);
      if (p.side == 1) copy_tile(to, w.source(step.chunk), full, channel, row);
      else copy_pixels(to, w.source(step.chunk), full, channel, left, top, image, tap.x, tap.y);
    }
    if (w.adds_residual)
      w.fetch_residual(tile, ring, [&](uint32 to, uint32 full, int column) { copy_tile(to, p.residual, full, column, row); });
  }
}

INLINE void assist(const Work&, char*, int) {}

struct Multiplier {
  Ring<STAGES> ring;
  int last;  // the slot whose products may still be running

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
