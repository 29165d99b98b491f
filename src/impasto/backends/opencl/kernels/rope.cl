// The Rope op. A thread rotates one of the `count` pairs. `sharers` images in a row use one table.
KERNEL rope(ROWS_OF(x), READS(rotations), UPDATES(out), int count, int sharers, int tokens, int heads, int size,
            int halves) {
  const int index = (int)get_global_id(0), pairs = size / 2;
  if (index >= count) return;
  const int pair = index % pairs, head = index / pairs % heads, row = index / pairs / heads;
  const int first = head * size + (halves ? pair : 2 * pair), gap = halves ? pairs : 1;
  const global item *x = AT(item, x) + (row * x_stride + first);
  global item *out = AT(item, out) + (row * heads * size + first);
  const float2 turn = AT(float2, rotations)[(row / tokens / sharers * tokens + row % tokens) * pairs + pair];
  const float a = load1(x), b = load1(x + gap);
  store1(a * turn.x - b * turn.y, out);
  store1(a * turn.y + b * turn.x, out + gap);
}
