// points[point][square][channel, padded to whole quads] = B^T d B, of the input after its prologue.
KERNEL winograd_input(SOURCE_ARGUMENTS(READS), RESULT_ARGUMENTS, UPDATES(points), int first, int count) {
  const Source s = SOURCE;
  const Result r = RESULT;
  const int padded = CEIL_DIV(s.channels, 4) * 4, index = (int)get_global_id(0);
  if (index >= count * padded) return;
  const int c = min(index % padded, s.channels - 1), real = index % padded < s.channels;
  const int3 corner = corner_of(&r, first + index / padded, SIDE);
  const float scale = s.has_affine ? s.affine[corner.z * 2 * s.channels + c] : 1.f;
  const float shift = s.has_affine ? s.affine[(corner.z * 2 + 1) * s.channels + c] : 0.f;

  float d[POINTS][POINTS], halfway[POINTS][POINTS];
#define PIXEL pixel_at(&s, &r, corner.z, corner.y + y - 1, corner.x + x - 1)
  EACH(y, POINTS) EACH(x, POINTS) d[y][x] = load1(channel_at(&s, max(PIXEL, 0), c)) * scale + shift;
  if (s.silu) EACH(y, POINTS) EACH(x, POINTS) d[y][x] = LOGISTIC_GATE(d[y][x], d[y][x], 1.f);
  EACH(y, POINTS) EACH(x, POINTS) d[y][x] = real && PIXEL >= 0 ? d[y][x] : 0.f;

  EACH(y, POINTS) EACH(x, POINTS) { COMBINE(halfway[y][x], INPUT_TRANSFORM[x], d[y][k]); }
  EACH(y, POINTS) EACH(x, POINTS) {
    float point;
    COMBINE(point, INPUT_TRANSFORM[y], halfway[k][x]);
    AT(float, points)[(y * POINTS + x) * count * padded + index] = point;
  }
}
