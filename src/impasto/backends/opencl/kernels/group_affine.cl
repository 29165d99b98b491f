// The second half: from group_sums to out[image][2][channel], a scale and a shift. One work group for each norm group.
// `earlier` and `running` are as in graph/ops.py.
KERNEL group_affine(SOURCE_ARGUMENTS(READS), READS(sums), READS(image_bias), READS(gain), READS(bias), UPDATES(out),
                    int image_bias_stride, int slices, int groups, float eps, READS(earlier), int running) {
  local float shared[THREADS];
  const Source s = SOURCE;
  const int image = GROUP / groups, size = s.channels / groups, first = GROUP % groups * size;
  const int pixels = s.height * s.width, padded = CEIL_DIV(s.channels, 4) * 4;
  const global float *sums = AT(float, sums) + image * slices * 2 * padded;
#define ADDED(c) (GIVEN(image_bias) ? load1(AT(item, image_bias) + (image * image_bias_stride + (c))) : 0.f)
#define ORIGIN(c) load1(channel_at(&s, image * pixels, c))

  // A thread keeps to one channel and some of its slices, so it adds those up before it needs the mean.
  const int across = min(size, THREADS), down = THREADS / across, own_slice = THREAD / across;
  const float pivot = ORIGIN(first), added_pivot = ADDED(first);
  float count = 0.f, mean = 0.f, spread = 0.f;  // of this thread's share, less the pivots
  for (int c = first + THREAD % across; c < first + size && own_slice < min(down, slices); c += across) {
    float n = 0.f, sum = 0.f, squares = 0.f;
    for (int slice = own_slice; slice < slices; slice += down) {
      n += (float)(pixels / slices + (slice < pixels % slices));
      sum += sums[slice * 2 * padded + c];
      squares += sums[(slice * 2 + 1) * padded + c];
    }
    float gap = (ORIGIN(c) - pivot) + (ADDED(c) - added_pivot) + sum / n - mean;
    spread += squares - sum * sum / n + gap * gap * count * n / (count + n);
    count += n;
    mean += gap * n / count;
  }
  const float all = (float)pixels * (float)size;
  float group_mean = sum_over(THREADS, count * mean, shared) / all, seen = (float)pixels;
  float variance = sum_over(THREADS, spread + count * (mean - group_mean) * (mean - group_mean), shared) / all;

  const int moments = image * 3 * groups + GROUP % groups;
  if (GIVEN(earlier)) {
    const global float *earlier_moments = AT(float, earlier) + moments;
    seen += earlier_moments[0];
    const float share = earlier_moments[0] / seen, own = (float)pixels / seen;
    const float distance = (earlier_moments[groups] - pivot - added_pivot) - group_mean;
    variance = own * variance + share * (earlier_moments[2 * groups] + own * distance * distance);
    group_mean += share * distance;
  }
  if (running) {
    if (THREAD < 3) {
      AT(float, out)[moments + THREAD * groups] =
          THREAD == 0 ? seen : THREAD == 1 ? group_mean + added_pivot + pivot : variance;
    }
    return;
  }

  for (int c = first + THREAD; c < first + size; c += THREADS) {
    float scale = AT(float, gain)[c] * rsqrt((variance < 0.f ? 0.f : variance) + eps);
    AT(float, out)[image * 2 * s.channels + c] = scale;
    AT(float, out)[(image * 2 + 1) * s.channels + c] =
        AT(float, bias)[c] + (ADDED(c) - added_pivot - group_mean - pivot) * scale;
  }
}
