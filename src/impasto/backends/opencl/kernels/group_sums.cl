// The first half of a group norm's statistics. A slice is every `slices`-th pixel of an image.
//
// sums[image][slice][2][channel, padded to whole quads] holds the sums of d and of d squared, where d is a value less
// that of its channel's first pixel. So a large mean costs the variance no digits.
KERNEL group_sums(SOURCE_ARGUMENTS(READS), UPDATES(sums), int images, int slices) {
  const Source s = SOURCE;
  const int quads = CEIL_DIV(s.channels, 4), pixels = s.height * s.width, index = (int)get_global_id(0);
  if (index >= images * slices * quads) return;
  const int c = index % quads * 4, slice = index / quads % slices, first = index / quads / slices * pixels;
  const float4 origin = widen(fetch(&s, first, c));
  float4 sum = splat(0.f), squares = splat(0.f);
  for (int pixel = slice; pixel < pixels; pixel += 8 * slices) {
    quad loaded[8];  // past the end, the first pixel stands in and adds nothing
    EACH(i, 8) loaded[i] = fetch(&s, pixel + i * slices < pixels ? first + pixel + i * slices : first, c);
    EACH(i, 8) {
      float4 d = widen(loaded[i]) - origin;
      sum += d, squares += d * d;
    }
  }
  global float4 *to = AT(float4, sums) + (index / quads * 2 * quads + c / 4);
  to[0] = sum, to[quads] = squares;
}
