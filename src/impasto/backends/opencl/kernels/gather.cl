// Adds up the parts of a product whose depth was split, in a fixed order, and applies the epilogue.
KERNEL gather(RESULT_ARGUMENTS, READS(partials), int columns, int parts) {
  const Result r = RESULT;
  const int quads = CEIL_DIV(columns, 4), index = (int)get_global_id(0);
  if (index >= r.rows * quads) return;
  float4 sums[1][1] = {{splat(0.f)}};
  for (int part = 0; part < parts; part++) sums[0][0] += AT(float4, partials)[part * r.rows * quads + index];
  finish(&r, sums, index / quads, index % quads * 4, columns);
}
