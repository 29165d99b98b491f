// The result's squares = A^T m A of partials[point][square][channel, padded to whole quads], then the epilogue.
KERNEL winograd_output(RESULT_ARGUMENTS, READS(partials), int first, int count) {
  const Result r = RESULT;
  const int padded = CEIL_DIV(r.channels, 4) * 4, index = (int)get_global_id(0), c = index % padded;
  if (index >= count * padded || c >= r.channels) return;
  const int3 corner = corner_of(&r, first + index / padded, SIDE);
  float bias = r.bias[c];
  if (r.has_image_bias) bias += load1(r.image_bias + (corner.z * r.image_bias_stride + c));

  float halfway[POINTS][SIDE], square[SIDE][SIDE];
  EACH(y, POINTS) {
    float line[POINTS];
    EACH(x, POINTS) line[x] = AT(float, partials)[(y * POINTS + x) * count * padded + index];
    EACH(x, SIDE) { COMBINE(halfway[y][x], OUTPUT_TRANSFORM[x], line[k]); }
  }
  EACH(y, SIDE) EACH(x, SIDE) { COMBINE(square[y][x], OUTPUT_TRANSFORM[y], halfway[k][x]); }

#define INSIDE (corner.y + y < r.height && corner.x + x < r.width)
#define PLACE (((corner.z * r.height + corner.y + y) * r.width + corner.x + x) * r.channels + c)
  if (r.has_residual) EACH(y, SIDE) EACH(x, SIDE) square[y][x] += INSIDE ? load1(r.residual + PLACE) : 0.f;
  EACH(y, SIDE) EACH(x, SIDE) if (INSIDE) store1(square[y][x] + bias, r.out + PLACE);
}
