// softmax(q k^T) v with a running maximum, so that the scores never reach memory. The head size is HEAD.
// With BIASED, a bias is added to the scores. Runs of `group` heads share one head of k and v.
//
// A group takes TILE_QUERIES queries through the keys, TILE_KEYS at a time. LANES threads share QUERIES queries: each
// has every LANES-th key's scores, and then COLUMNS of the result. Both products are tiled in registers.
//
// One pool of local memory holds first q and k, DEPTH channels at a time, and then the shares and v, VALUES keys at a
// time. That is how a head of 512 fits in 32 KB.

#define DOWN (TILE_QUERIES / QUERIES)
#define KEYS (TILE_KEYS / LANES)
#define COLUMNS CEIL_DIV(HEAD, LANES)
#define QUADS (COLUMNS / 4)  // of the columns, as many as possible go in fours
#define SINGLES (COLUMNS % 4)
// Pitches are in quads. Odd ones put neighbouring rows in different banks.
#define PITCH (DEPTH / 4 | 1)
#define SHARE_PITCH (TILE_QUERIES / 4 | 1)
#define VALUE_PITCH (COLUMNS * LANES / 4)
#define SCORING ((TILE_QUERIES + TILE_KEYS) * PITCH)
#define WEIGHING (TILE_KEYS * SHARE_PITCH + VALUES * VALUE_PITCH)

// Copies `rows` x `quads` from (first, column) of a head. Rows past `last` repeat it, and columns past HEAD are zero.
INLINE void stage(local float4 *to, int pitch, int rows, int quads, const global item *from, int stride, int first,
                  int last, int column) {
  EACH(i, CEIL_DIV(rows * quads, THREADS)) {
    int index = min(THREAD + i * THREADS, rows * quads - 1), row = index / quads, c = column + index % quads * 4;
    int safe = min(c, (HEAD - 1) & ~3);
    float4 v = load4(from + (min(first + row, last) * stride + safe), HEAD - safe);
    if (rows * quads % THREADS == 0 || THREAD + i * THREADS < rows * quads)
      to[row * pitch + index % quads] = c < HEAD ? v : splat(0.f);
  }
}

KERNEL attention(READS(q), READS(k), READS(v), UPDATES(out), int q_stride, int k_stride, int v_stride, int queries,
                 int keys, int heads, int group, int causal, float scale, BIAS_ARGUMENTS) {
  local float4 pool[SCORING > WEIGHING ? SCORING : WEIGHING], exchange[DOWN * QUERIES / 4][LANES];
  local float4 *values = pool + TILE_KEYS * SHARE_PITCH;
  const int blocks = CEIL_DIV(queries, TILE_QUERIES), top = GROUP % blocks * TILE_QUERIES;
  const int head = GROUP / blocks % heads, image = GROUP / blocks / heads;
  const int lane = THREAD % LANES, down = THREAD / LANES;
  const global item *q = AT(item, q) + (image * queries * q_stride + head * HEAD);
  const global item *k = AT(item, k) + (image * keys * k_stride + head / group * HEAD);
  const global item *v = AT(item, v) + (image * keys * v_stride + head / group * HEAD);
#define QUERY(i) (top + down + (i) * DOWN)
#define FOUR(array, i) (float4)(array[4 * (i)], array[4 * (i) + 1], array[4 * (i) + 2], array[4 * (i) + 3])

  // A float4 here is four queries.
  float4 highest[QUERIES / 4], totals[QUERIES / 4], sums[COLUMNS][QUERIES / 4];
  EACH(i, QUERIES / 4) {
    highest[i] = splat(-FLT_MAX), totals[i] = splat(0.f);
    EACH(j, COLUMNS) sums[j][i] = splat(0.f);
  }

  const int end = causal ? min(keys, top + TILE_QUERIES) : keys;
  for (int first = 0; first < end; first += TILE_KEYS) {
    float scores[KEYS][QUERIES];
    EACH(j, KEYS) EACH(i, QUERIES) scores[j][i] = 0.f;
    for (int depth = 0; depth < HEAD; depth += DEPTH) {
      SYNC;
      stage(pool, PITCH, TILE_QUERIES, DEPTH / 4, q, q_stride, top, queries - 1, depth);
      stage(pool + TILE_QUERIES * PITCH, PITCH, TILE_KEYS, DEPTH / 4, k, k_stride, first, keys - 1, depth);
      SYNC;
      _Pragma("unroll 1") for (int d = 0; d < DEPTH / 4; d++) {
        float4 own[QUERIES];
        EACH(i, QUERIES) own[i] = pool[(down + i * DOWN) * PITCH + d];
        EACH(j, KEYS) {
          float4 key = pool[(TILE_QUERIES + lane + j * LANES) * PITCH + d];
          EACH(i, QUERIES) {
            scores[j][i] += own[i].x * key.x;
            scores[j][i] += own[i].y * key.y;
            scores[j][i] += own[i].z * key.z;
            scores[j][i] += own[i].w * key.w;
          }
        }
      }
    }
    if (BIASED)
      EACH(j, KEYS) EACH(i, QUERIES)
        scores[j][i] += BIAS(min(QUERY(i), queries - 1), min(first + lane + j * LANES, keys - 1));
    if (causal || first + TILE_KEYS > keys) {
      EACH(j, KEYS) EACH(i, QUERIES) {
        int key = first + lane + j * LANES;
        if (key >= keys || (causal && key > QUERY(i))) scores[j][i] = -INFINITY;
      }
    }
    EACH(i, QUERIES / 4) {
      float4 high = FOUR(scores[0], i);
      EACH(j, KEYS) high = fmax(high, FOUR(scores[j], i));
      exchange[i * DOWN + down][lane] = high;
    }
    SYNC;

    stage(values, VALUE_PITCH, VALUES, VALUE_PITCH, v, v_stride, first, keys - 1, 0);
    EACH(i, QUERIES / 4) {
      float4 high = highest[i];
      EACH(other, LANES) high = fmax(high, exchange[i * DOWN + down][other]);
      float4 fading = EXP2((highest[i] - high) * scale);
      highest[i] = high, totals[i] *= fading;
      EACH(j, COLUMNS) sums[j][i] *= fading;
      EACH(j, KEYS) {
        float4 share = EXP2((FOUR(scores[j], i) - high) * scale);
        totals[i] += share;
        pool[(lane + j * LANES) * SHARE_PITCH + i * DOWN + down] = share;
      }
    }
    for (int done = 0; done < TILE_KEYS; done += VALUES) {
      if (done) stage(values, VALUE_PITCH, VALUES, VALUE_PITCH, v, v_stride, first + done, keys - 1, 0);
      SYNC;
      _Pragma("unroll 1") for (int run = 0; run < VALUES; run += RUN) EACH(n, RUN) {
        const local float4 *value = values + (run + n) * VALUE_PITCH;
        float4 shares[QUERIES / 4];
        EACH(i, QUERIES / 4) shares[i] = pool[(done + run + n) * SHARE_PITCH + i * DOWN + down];
        EACH(j, QUADS) {
          float4 four = value[lane + j * LANES];
          EACH(i, QUERIES / 4) {
            sums[4 * j][i] += four.x * shares[i];
            sums[4 * j + 1][i] += four.y * shares[i];
            sums[4 * j + 2][i] += four.z * shares[i];
            sums[4 * j + 3][i] += four.w * shares[i];
          }
        }
        EACH(j, SINGLES) {
          float one = ((const local float *)value)[(4 * QUADS + j) * LANES + lane];
          EACH(i, QUERIES / 4) sums[4 * QUADS + j][i] += one * shares[i];
        }
      }
      if (VALUES < TILE_KEYS) SYNC;
    }
  }

  EACH(i, QUERIES / 4) exchange[i * DOWN + down][lane] = totals[i];
  SYNC;
  EACH(i, QUERIES / 4) {
    float4 all = splat(0.f);
    EACH(other, LANES) all += exchange[i * DOWN + down][other];
    float results[4][COLUMNS];
    EACH(j, COLUMNS) {
      float4 four = sums[j][i] * (1.f / all);
      results[0][j] = four.x, results[1][j] = four.y, results[2][j] = four.z, results[3][j] = four.w;
    }
    EACH(n, 4) if (QUERY(4 * i + n) < queries) {
      global item *out = AT(item, out) + ((image * queries + QUERY(4 * i + n)) * heads + head) * HEAD;
      EACH(j, QUADS) {
        int c = 4 * (lane + j * LANES);
        if (c < HEAD) store4(FOUR(results[n], j), out + c, HEAD - c);
      }
      EACH(j, SINGLES) {
        int c = (4 * QUADS + j) * LANES + lane;
        if (c < HEAD) store1(results[n][4 * QUADS + j], out + c);
      }
    }
  }
}
