// Attention with no local memory and no barrier. A thread takes one query and COLUMNS of its result, so a wider head
// has its scores worked out more than once.
KERNEL plain_attention(READS(q), READS(k), READS(v), UPDATES(out), int q_stride, int k_stride, int v_stride,
                       int queries, int keys, int heads, int group, int causal, float scale, BIAS_ARGUMENTS,
                       int images, int size) {
  const int index = (int)get_global_id(0), runs = CEIL_DIV(size, COLUMNS), query = index % queries;
  const int left = index / queries % runs * COLUMNS, head = index / queries / runs % heads;
  const int image = index / queries / runs / heads;
  if (image >= images) return;
  const global item *q = AT(item, q) + ((image * queries + query) * q_stride + head * size);
  const global item *k = AT(item, k) + (image * keys * k_stride + head / group * size);
  const global item *v = AT(item, v) + (image * keys * v_stride + head / group * size);
#define EACH_QUAD EACH(j, COLUMNS / 4) if (left + 4 * j < size)

  float highest = -FLT_MAX, all = 0.f;
  float4 sums[COLUMNS / 4];
  EACH(j, COLUMNS / 4) sums[j] = splat(0.f);
  for (int key = 0; key < (causal ? query + 1 : keys); key++, k += k_stride, v += v_stride) {
    float4 products = splat(0.f);
    for (int c = 0; c < size; c += 4) products += load4(q + c, size - c) * load4(k + c, size - c);
    float score = total(products) + (GIVEN(bias) ? BIAS(query, key) : 0.f);
    if (score > highest) {
      float fading = EXP2((highest - score) * scale);
      highest = score, all *= fading;
      EACH_QUAD sums[j] *= fading;
    }
    float share = EXP2((score - highest) * scale);
    all += share;
    EACH_QUAD sums[j] += share * load4(v + left + 4 * j, size - left - 4 * j);
  }
  global item *out = AT(item, out) + (((image * queries + query) * heads + head) * size + left);
  EACH_QUAD store4(sums[j] / all, out + 4 * j, size - left - 4 * j);
}
