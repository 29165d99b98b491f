// Every op that treats each element by itself: the prologue, one of a few extras, the epilogue. A thread takes a quad.
//
// With `gated`, the source has twice the channels, and its second half gates its first. Its negative values are
// multiplied by `slope` or by their channel's `slopes`. `y` is added, times `scale` and times `gain`.
KERNEL copy(SOURCE_ARGUMENTS(UPDATES), RESULT_ARGUMENTS, READS(slopes), READS(y), READS(gain), float slope, float scale,
            int gated, int repeats) {
  const Source s = SOURCE;
  const Result r = RESULT;
  const int quads = CEIL_DIV(r.channels, 4), index = (int)get_global_id(0);
  if (index >= r.rows * quads) return;
  const int row = index / quads, c = index % quads * 4, line = row / r.width, image = line / r.height / repeats;
  const int pixel = pixel_at(&s, &r, image, line % r.height, row % r.width);

  float4 v = prologue(&s, widen(fetch(&s, pixel, c)), image, c);
  if (gated) v *= gelu4(widen(fetch(&s, pixel, r.channels + c)));
  v = select(v * (GIVEN(slopes) ? AT(float4, slopes)[c / 4] : splat(slope)), v, v > splat(0.f));
  if (GIVEN(y))
    v += load4(AT(item, y) + (row * r.channels + c), r.channels - c) * (GIVEN(gain) ? scale * *AT(float, gain) : scale);
  float4 sums[1][1] = {{v}};
  finish(&r, sums, row, c, r.channels);
}
