#include "plain.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>

namespace impasto::plain {
namespace {

double swish(double x, double slope) { return x / (1 + std::exp(-slope * x)); }
double gelu(double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; }

double activate(double x, Activation activation) {
  switch (activation) {
    case Activation::none:
    case Activation::geglu:
      break;
    case Activation::silu:
      return swish(x, 1);
    case Activation::gelu:
      return gelu(x);
    case Activation::quick_gelu:
      return swish(x, 1.702);
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::acos(-1.0)) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::tanh:
      return std::tanh(x);
  }
  return x;
}

double item(const Rows& rows, Storage storage, Index image, Index pixel, Index channel, double absent = 0) {
  return rows.data ? element(rows.data, storage, image * rows.image_stride + pixel * rows.stride + channel) : absent;
}

Index channels_of(const Input& in) { return in.x_channels + in.tail_channels; }

// The whole input after its prologue, before any upsampling.
Result prologue(const Input& in) {
  Result values;
  const Index channels = channels_of(in), pixels = in.height * in.width;
  for (Index pixel = 0; pixel < in.images * pixels; ++pixel) {
    for (Index c = 0; c < channels; ++c) {
      double x = c < in.x_channels ? element(in.x, in.storage, pixel * in.x_channels + c)
                                   : element(in.tail, in.storage, pixel * in.tail_channels + c - in.x_channels);
      if (in.affine)
        x = x * in.affine[pixel / pixels * 2 * channels + c] + in.affine[(pixel / pixels * 2 + 1) * channels + c];
      values.push_back(in.silu ? swish(x, 1) : x);
    }
  }
  return values;
}

// `value(image, y, x, channel)` is the op's result before the bias.
template <class Value>
Result epilogue(const Output& out, Value value) {
  Result results;
  for (Index pixel = 0; pixel < out.images * out.height * out.width; ++pixel) {
    const Index image = pixel / out.width / out.height;
    const auto biased = [&](Index c) {
      return value(image, pixel / out.width % out.height, pixel % out.width, c) + (out.bias ? out.bias[c] : 0);
    };
    for (Index c = 0; c < out.channels; ++c) {
      double x = activate(biased(c), out.activation);
      if (out.activation == Activation::geglu) x *= gelu(biased(out.channels + c));
      if (out.gate) x *= element(out.gate, out.storage, image * out.gate_stride + c);
      if (out.image_bias) x += element(out.image_bias, out.storage, image * out.image_bias_stride + c);
      if (out.residual) x += element(out.residual, out.storage, pixel * out.channels + c);
      results.push_back(x);
    }
  }
  return results;
}

const double* pixel_of(const Result& values, const Input& in, Index image, Index y, Index x) {
  const Index scale = in.upsample ? 2 : 1;
  return values.data() + ((image * in.height + y / scale) * in.width + x / scale) * channels_of(in);
}

Result elements(const void* array, Storage storage, Index first, Index count) {
  Result values;
  for (Index at = first; at < first + count; ++at) values.push_back(element(array, storage, at));
  return values;
}

struct Moments {
  double mean, variance;
};

Moments moments(const Result& values) {
  const double count = double(values.size()), mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double x : values) squares += (x - mean) * (x - mean);
  return {mean, squares / count};
}

}  // namespace

double element(const void* array, Storage storage, Index at) {
  if (storage == Storage::f32) return static_cast<const float*>(array)[at];
  const std::uint32_t half = static_cast<const std::uint16_t*>(array)[at];
  const std::uint32_t bits = storage == Storage::bf16 ? half << 16 : (half & 0x8000) << 16 | (half & 0x7fff) << 13;
  float x;
  std::memcpy(&x, &bits, sizeof x);
  if (storage == Storage::bf16) return x;
  return (half & 0x7c00) == 0x7c00 ? HUGE_VAL : x * 0x1p112;
}

double rounded(double x, Storage storage) {
  if (storage == Storage::f32) return float(x);
  int exponent;
  std::frexp(x, &exponent);
  const int last_bit = storage == Storage::f16 ? std::max(exponent - 11, -24) : exponent - 8;
  return std::ldexp(std::nearbyint(std::ldexp(x, -last_bit)), last_bit);
}

float weight(const unsigned char* row, Blocks type, Index input) {
  const BlockFormat format = kBlockFormats[int(type)];
  const unsigned char* const b = row + format.row_bytes + input / format.inputs * format.bytes;
  const int i = int(input % format.inputs), run = i / 32, part = i / 16;
  float scale;
  std::uint16_t halves[2] = {};
  std::memcpy(&scale, row, sizeof scale);
  std::memcpy(halves, b + format.halves_at, std::size_t(2 * format.halves));
  const float d = float(element(halves, Storage::f16, 0)), minimum = float(element(halves, Storage::f16, 1));
  // Codes of `width` bits that lie from byte `at` on, in rounds of `span` bytes which fill the lowest bits first.
  const auto code = [=](int at, int width, int span, int index) {
    const int each = 8 / width * span;
    return b[at + index / each * span + index % span] >> index % each / span * width & ((1 << width) - 1);
  };
  const auto six_bits = [=](int at, int shift) {
    return run < 4 ? b[at + run] & 63 : (b[8 + run] >> shift & 15) | b[at + run - 4] >> 6 << 4;
  };
  switch (type) {
    case Blocks::int8:
      return scale * float(std::int8_t(b[i]));
    case Blocks::q8_0:
      return d * float(std::int8_t(b[2 + i]));
    case Blocks::q5_0:
      return d * float(code(6, 4, 16, i) + 16 * code(2, 1, 1, i) - 16);
    case Blocks::q4_0:
      return d * float(code(2, 4, 16, i) - 8);
    case Blocks::q2_k:
      return d * float((b[part] & 15) * code(16, 2, 32, i)) - minimum * float(b[part] >> 4);
    case Blocks::q3_k:
      return d * float((code(96, 4, 8, part) + 16 * code(104, 2, 4, part) - 32) *
                       (code(32, 2, 32, i) + 4 * code(0, 1, 32, i) - 4));
    case Blocks::q4_k:
      return d * float(six_bits(4, 0) * code(16, 4, 32, i)) - minimum * float(six_bits(8, 4));
    case Blocks::q5_k:
      return d * float(six_bits(4, 0) * (code(48, 4, 32, i) + 16 * code(16, 1, 32, i))) -
             minimum * float(six_bits(8, 4));
    case Blocks::q6_k:
      return d * float(std::int8_t(b[192 + part]) * (code(0, 4, 64, i) + 16 * code(128, 2, 32, i) - 32));
    default:
      return NAN;
  }
}

Result evaluate(const Linear& op, const std::vector<float>& weights) {
  const Result values = prologue(op.input);
  const Index channels = channels_of(op.input);
  return epilogue(op.output, [&](Index image, Index y, Index x, Index c) {
    const double* row = pixel_of(values, op.input, image, y, x);
    return std::inner_product(row, row + channels, weights.data() + c * channels, 0.0);
  });
}

Result evaluate(const Conv& op, const std::vector<float>& weights) {
  const Input& in = op.input;
  const Result values = prologue(in);
  const Index height = in.upsample ? op.output.height : in.height, width = in.upsample ? op.output.width : in.width;
  return epilogue(op.output, [&](Index image, Index y, Index x, Index c) {
    double sum = 0;
    for (Index tap = 0; tap < 9; ++tap) {
      const Index row = y * op.stride + tap / 3 - op.pad, column = x * op.stride + tap % 3 - op.pad;
      if (row < 0 || row >= height || column < 0 || column >= width) continue;
      const double* pixel = pixel_of(values, in, image, row, column);
      const float* filter = weights.data() + c * channels_of(in) * 9 + tap;
      for (Index i = 0; i < channels_of(in); ++i) sum += pixel[i] * filter[i * 9];
    }
    return sum;
  });
}

// Each pair of base-4 digits that lies on the anti-diagonal flips the sign.
Result evaluate(const Hadamard& op) {
  const Result x = elements(op.x, op.storage, 0, op.runs * op.size);
  Result results(x.size());
  for (Index at = 0; at < op.runs * op.size; ++at) {
    for (Index from = 0; from < op.size; ++from) {
      double factor = 1;
      for (Index unit = 1; unit < op.size; unit *= 4) factor *= at / unit % 4 + from / unit % 4 == 3 ? -0.5 : 0.5;
      results[at] += factor * x[at - at % op.size + from];
    }
  }
  return results;
}

Result evaluate(const Emphasis& op) {
  Result x = elements(op.x, op.storage, 0, op.images * op.pixels * op.channels), sums(op.images * op.pixels);
  for (Index at = 0; at < Index(x.size()); ++at) sums[at / op.channels] += x[at];
  for (Index at = 0; at < Index(x.size()); ++at) {
    const auto first = sums.begin() + at / op.channels / op.pixels * op.pixels;
    const auto [least, greatest] = std::minmax_element(first, first + op.pixels);
    x[at] *= *greatest > *least ? (sums[at / op.channels] - *least) / (*greatest - *least) : 0;
  }
  return x;
}

Result evaluate(const Pointwise& op) {
  Result results;
  const Index pixels = op.height * op.width, side = op.upsample ? 2 : 1;
  for (Index row = 0; row < op.images * pixels; ++row) {
    const Index image = row / pixels, pixel = row % pixels, from_image = op.repeat ? image / 2 : image;
    const Index from = pixel / op.width / side * op.x_width + pixel % op.width / side;
    for (Index c = 0; c < op.channels; ++c) {
      const auto own = [&](const Rows& rows, double absent) { return item(rows, op.storage, image, pixel, c, absent); };
      double x = c < op.x_channels ? item(op.x, op.storage, from_image, from, c)
                                   : item(op.tail, op.storage, from_image, from, c - op.x_channels);
      if (op.affine) x = x * op.affine[image * 2 * op.channels + c] + op.affine[(image * 2 + 1) * op.channels + c];
      x = activate(x, op.activation);
      if (x < 0) x *= op.slopes ? op.slopes[c] : op.slope;
      x = x * own(op.times, 1) * (1 + own(op.scale, 0)) + own(op.shift, 0);
      results.push_back(x + own(op.y, 0) * own(op.gate, 1) * op.factor * (op.gain ? *op.gain : 1));
    }
  }
  return results;
}

Result evaluate(const GroupStats& op) {
  const Result values = prologue(op.input);
  const Index channels = channels_of(op.input), width = channels / op.groups;
  Result affine(op.input.images * 2 * channels);
  for (Index image = 0; image < op.input.images; ++image) {
    const auto added = [&](Index c) {
      return op.image_bias ? element(op.image_bias, op.input.storage, image * op.image_bias_stride + c) : 0;
    };
    for (Index first = 0; first < channels; first += width) {
      Result group;
      for (Index pixel = 0; pixel < op.input.height * op.input.width; ++pixel) {
        const double* row = pixel_of(values, op.input, image, 0, pixel);
        for (Index c = first; c < first + width; ++c) group.push_back(row[c] + added(c));
      }
      const Moments stats = moments(group);
      for (Index c = first; c < first + width; ++c) {
        const double scale = op.gain[c] / std::sqrt(stats.variance + op.eps);
        affine[image * 2 * channels + c] = scale;
        affine[(image * 2 + 1) * channels + c] = op.bias[c] + (added(c) - stats.mean) * scale;
      }
    }
  }
  return affine;
}

Result evaluate(const Norm& op) {
  Result results;
  for (Index row = 0; row < op.images * op.tokens; ++row) {
    const auto own = [&](const Rows& rows, Index c) {
      return item(rows, op.storage, row / op.tokens, row % op.tokens, c);
    };
    for (Index first = 0; first < op.heads * op.head_size; first += op.head_size) {
      Result head;
      for (Index c = 0; c < op.head_size; ++c) head.push_back(own(op.x, first + c));
      Moments stats = moments(head);
      if (op.rms) stats = {0, stats.variance + stats.mean * stats.mean};
      for (Index c = 0; c < op.head_size; ++c) {
        const double normed = (head[c] - stats.mean) / std::sqrt(stats.variance + op.eps);
        const double weighted = normed * (op.gain ? op.gain[c] : 1) + (op.bias ? op.bias[c] : 0);
        results.push_back(weighted * (1 + own(op.scale, first + c)) + own(op.shift, first + c));
      }
    }
  }
  return results;
}

Result evaluate(const Rope& op) {
  Result results;
  const Index half = op.head_size / 2;
  for (Index row = 0; row < op.images * op.tokens; ++row) {
    const Index image = row / op.tokens, token = row % op.tokens;
    const float* table = op.rotations + (image / (op.images / op.tables) * op.tokens + token) * op.head_size;
    for (Index c = 0; c < op.heads * op.head_size; ++c) {
      const Index i = c % op.head_size, pair = op.halves ? i % half : i / 2, gap = op.halves ? half : 1;
      const bool second = op.halves ? i >= half : i % 2;
      const double partner = item(op.x, op.storage, image, token, second ? c - gap : c + gap);
      results.push_back(item(op.x, op.storage, image, token, c) * table[2 * pair] +
                        (second ? partner : -partner) * table[2 * pair + 1]);
    }
  }
  return results;
}

Result evaluate(const Attention& op) {
  const auto widened = [&](const void* array, Index tokens, Index stride, Index heads) {
    return elements(array, op.storage, 0, (op.images * tokens - 1) * stride + heads * op.head_size);
  };
  const Result all_q = widened(op.q, op.queries, op.q_stride, op.heads);
  const Result all_k = widened(op.k, op.keys, op.k_stride, op.key_heads);
  const Result all_v = widened(op.v, op.keys, op.v_stride, op.key_heads);
  Result results;
  for (Index query = 0; query < op.images * op.queries; ++query) {
    const Index image = query / op.queries, first_key = image * op.keys;
    for (Index head = 0; head < op.heads; ++head) {
      const Index channel = head / (op.heads / op.key_heads) * op.head_size;
      Result shares(op.causal ? query % op.queries + 1 : op.keys), sums(op.head_size);
      for (Index key = 0; key < Index(shares.size()); ++key) {
        const double *q = &all_q[query * op.q_stride + head * op.head_size],
                     *k = &all_k[(first_key + key) * op.k_stride + channel];
        for (Index i = 0; i < op.head_size; ++i) shares[key] += q[i] * k[i];
        shares[key] /= op.divisor;
        if (const ScoreBias& b = op.bias; b.data) {
          shares[key] += b.data[image / b.images_per_table * b.table_stride + head * b.head_stride +
                                query % op.queries * b.query_stride + key];
        }
      }
      const double peak = *std::max_element(shares.begin(), shares.end());
      for (double& share : shares) share = std::exp(share - peak);
      for (Index key = 0; key < Index(shares.size()); ++key) {
        const double* v = &all_v[(first_key + key) * op.v_stride + channel];
        for (Index i = 0; i < op.head_size; ++i) sums[i] += shares[key] * v[i];
      }
      const double mass = std::accumulate(shares.begin(), shares.end(), 0.0);
      for (const double sum : sums) results.push_back(sum / mass);
    }
  }
  return results;
}

}  // namespace impasto::plain
