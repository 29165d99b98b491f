// The Pointwise op, after a group norm's affine map if there is one. A thread reads and then writes one quad, so `out`
// may be x. `height`, `width` and `channels` are out's.
KERNEL pointwise(UPDATES(x), int x_stride, ROWS_OF(tail), ROWS_OF(times), ROWS_OF(scale), ROWS_OF(shift), ROWS_OF(y),
                 ROWS_OF(gate), READS(affine), READS(slopes), READS(gain), UPDATES(out), int rows, int height, int width,
                 int channels, int x_height, int x_width, int x_channels, int upsample, int repeat, int activation,
                 float slope, float factor) {
  const int quads = CEIL_DIV(channels, 4), index = (int)get_global_id(0);
  if (index >= rows * quads) return;
  const int row = index / quads, c = index % quads * 4, line = row / width, image = line / height;
  const int from = ((image >> repeat) * x_height + (line % height >> upsample)) * x_width + (row % width >> upsample);
#define JOINED(c) \
  ((c) < x_channels ? AT(item, x) + (from * x_stride + (c)) : AT(item, tail) + (from * tail_stride + (c) - x_channels))

#if RAGGED
  float parts[4];
  EACH(i, 4) parts[i] = c + i < channels ? load1(JOINED(c + i)) : 0.f;
  float4 v = (float4)(parts[0], parts[1], parts[2], parts[3]);
#else
  float4 v = load4(JOINED(c), 4);
#endif
  if (GIVEN(affine)) {
    const global float *map = AT(float, affine) + image * 2 * channels + c;
    v = v * load_floats(map, channels - c) + load_floats(map + channels, channels - c);
  }
  if (activation) v = activate(v, activation);
  v = select(v * (GIVEN(slopes) ? AT(float4, slopes)[c / 4] : splat(slope)), v, v > splat(0.f));
  if (GIVEN(times)) v *= ROW_QUAD(times, row, c);
  if (GIVEN(scale)) v *= 1.f + ROW_QUAD(scale, image, c);
  if (GIVEN(shift)) v += ROW_QUAD(shift, image, c);
  if (GIVEN(gain)) factor *= *AT(float, gain);
  if (GIVEN(y)) v += ROW_QUAD(y, row, c) * (GIVEN(gate) ? ROW_QUAD(gate, image, c) * factor : splat(factor));
  store4(v, AT(item, out) + (row * channels + c), channels - c);
}
