#include "library/sampling.h"

#include <algorithm>
#include <cmath>

namespace impasto {
namespace {

constexpr double kTau = 6.283185307179586;

// Between whole timesteps, log(sigma) is linear.
double timestep_of(double sigma, const std::vector<double>& log_sigmas) {
  const double own = std::log(sigma);
  const auto above = std::upper_bound(log_sigmas.begin() + 1, log_sigmas.end() - 1, own);
  return double(above - log_sigmas.begin() - 1) +
         std::min(std::max((own - above[-1]) / (*above - above[-1]), 0.0), 1.0);
}

}  // namespace

NoiseStream::NoiseStream(std::uint64_t seed, std::int32_t rng, Index cells)
    : seed_(seed), rng_(rng), cells_(cells), twister_(std::uint32_t(seed)) {}

Floats NoiseStream::next() {
  Floats drawn(std::size_t(cells_ * kLatentChannels)), arranged(drawn.size());
  rng_ == IMPASTO_RNG_PHILOX ? draw_philox(drawn) : draw_twister(drawn);
  for (Index at = 0; at < length(drawn); ++at) arranged[at % cells_ * kLatentChannels + at / cells_] = drawn[at];
  return arranged;
}

// Philox4x32-10 with the counter (draw, 0, element, 0), and Box-Muller.
void NoiseStream::draw_philox(Floats& values) {
  for (Index at = 0; at < length(values); ++at) {
    std::uint32_t c0 = draws_, c1 = 0, c2 = std::uint32_t(at), c3 = 0;
    std::uint32_t k0 = std::uint32_t(seed_), k1 = std::uint32_t(seed_ >> 32);
    for (int round = 0; round < 10; ++round, k0 += 0x9e3779b9, k1 += 0xbb67ae85) {
      const std::uint64_t p = std::uint64_t{c0} * 0xd2511f53, q = std::uint64_t{c2} * 0xcd9e8d57;
      c0 = std::uint32_t(q >> 32) ^ c1 ^ k0, c1 = std::uint32_t(q);
      c2 = std::uint32_t(p >> 32) ^ c3 ^ k1, c3 = std::uint32_t(p);
    }
    const float radius = std::sqrt(float(-2 * std::log((c0 + 0.5) * 0x1p-32)));
    values[at] = radius * std::sin((float(c1) + 0.5f) * float(kTau * 0x1p-32));
  }
  ++draws_;
}

// torch.randn on a CPU: Box-Muller in groups of 16. A last group that is not whole is drawn again, over the one before.
void NoiseStream::draw_twister(Floats& values) {
  const auto group_of_16 = [&](float* to) {
    for (int i = 0; i < 16; ++i) to[i] = float(twister_() & 0xffffff) * 0x1p-24f;
    for (int i = 0; i < 8; ++i) {
      const float radius = std::sqrt(-2 * std::log(1 - to[i])), angle = float(kTau) * to[i + 8];
      to[i] = radius * std::cos(angle), to[i + 8] = radius * std::sin(angle);
    }
  };
  for (Index at = 0; at + 16 <= length(values); at += 16) group_of_16(&values[at]);
  if (values.size() % 16 == 0) return;
  twister_.discard(values.size() % 16);
  group_of_16(&values[values.size() - 16]);
}

Schedule::Schedule(const Bundle& bundle, const impasto_job& job, bool zero_terminal_snr) {
  const bool is_lcm = job.sampler == IMPASTO_SAMPLER_LCM;
  const std::string name = job.schedule ? ascii_lower(job.schedule) : is_lcm ? "lcm" : "normal";
  const Json& known = bundle.settings["schedules"];
  if (!known.find(name)) {
    std::string names;
    for (const Json& each : known.items()) names += joined({names.empty() ? "" : ", ", each.key()});
    fail(IMPASTO_INVALID_ARGUMENT, {"Unknown schedule '", excerpt(name), "'. Choose from ", names, "."});
  }
  const std::string folder = zero_terminal_snr ? "ztsnr/" : "usual/";
  const Floats table = bundle.table<float>(folder + "schedules/" + name);
  const Index asked = job.steps, most = Index((std::sqrt(8.0 * double(table.size()) + 1) - 1) / 2);
  if (asked < 1 || asked > most) {
    fail(IMPASTO_INVALID_ARGUMENT, {"The ", name, " schedule takes 1 to ", most, " steps, not ", asked, "."});
  }
  // As in A1111, img2img runs the last of the steps.
  const Index run = job.image ? Index(std::min(job.strength, 0.999) * double(asked)) + 1 : asked;
  const auto end = table.begin() + asked * (asked + 1) / 2;
  sigmas.assign(end - run, end);
  const std::vector<double> log_sigmas = bundle.table<double>(folder + "log_sigmas");
  expect(log_sigmas.size() >= 2, "its noise levels are cut short");
  for (const double sigma : sigmas) timesteps.push_back(timestep_of(sigma, log_sigmas));
  sigmas.push_back(0);
  const bool unit_variance = !job.image && (is_lcm || known[name]["unit_variance"].number() != 0);
  first_noise = unit_variance ? std::hypot(sigmas[0], 1) : sigmas[0];
}

Floats combined(double a, const Floats& x, double b, const Floats& y) {
  Floats sum(x.size());
  for (std::size_t at = 0; at < x.size(); ++at) sum[at] = float(a) * x[at] + float(b) * y[at];
  return sum;
}

Floats sample(std::int32_t sampler, const Schedule& schedule, Floats x, const Denoise& denoise, NoiseStream& noise) {
  const std::vector<double>& sigmas = schedule.sigmas;
  Floats earlier;
  for (Index step = 0; step < schedule.steps() - 1; ++step) {
    const double sigma = sigmas[step], target = sigmas[step + 1], keep = target / sigma;
    Floats estimate = denoise(x, step);
    if (sampler == IMPASTO_SAMPLER_LCM) {
      x = combined(1, estimate, target, noise.next());
    } else if (sampler == IMPASTO_SAMPLER_EULER_A) {
      x = combined(keep * keep, x, 1 - keep * keep, estimate);
      x = combined(1, x, target * std::sqrt(1 - keep * keep), noise.next());
    } else if (sampler == IMPASTO_SAMPLER_DPMPP_2M && step > 0) {
      const double slope = (1 - keep) * std::log(sigma / target) / (2 * std::log(sigmas[step - 1] / sigma));
      x = combined(1, combined(keep, x, 1 - keep + slope, estimate), -slope, earlier);
    } else {
      x = combined(keep, x, 1 - keep, estimate);
    }
    earlier = std::move(estimate);
  }
  return denoise(x, schedule.steps() - 1);
}

}  // namespace impasto
