// Between pixels and latents.
#include <algorithm>
#include <cmath>

#include "library/job.h"

namespace impasto {
namespace {

// Values in -1..1 as bytes, rounded as diffusers does.
Bytes as_pixels(const Floats& values) {
  Bytes pixels(values.size());
  for (std::size_t at = 0; at < values.size(); ++at) {
    pixels[at] = std::uint8_t(std::nearbyint(std::clamp(values[at] * 127.5f + 127.5f, 0.f, 255.f)));
  }
  return pixels;
}

// The mean of the latent's distribution. With `masked`, what is repainted is grey.
Floats encode_picture(const RunningJob& run, BoundProgram& program, bool masked) {
  expect(program.input_floats("pixels") == 3 * run.pixels(), "an input has the wrong size");
  Floats values(std::size_t(3 * run.pixels()));
  for (Index at = 0; at < 3 * run.pixels(); ++at) {
    if (!masked || !run.is_repainted(at / 3)) values[at] = float(run.job.image[at]) / 127.5f - 1;
  }
  program.write("pixels", values);
  program.run(Role::step);
  const Floats moments = program.read("moments", 2 * kLatentChannels * run.plan.cells());
  values.resize(moments.size() / 2);
  for (Index at = 0; at < length(values); ++at) values[at] = moments[at + at / 4 * 4] * run.training.latent_scale;
  return run.finite(Floats(values), "VAE");
}

Floats run_decoder(const RunningJob& run, BoundProgram& program, Floats latent, bool tiny) {
  for (float& each : latent) each = tiny ? 3 * std::tanh(each / 3) : each / run.training.latent_scale;
  program.write("latent", latent);
  program.run(Role::step);
  Floats values = program.read("pixels", 3 * run.pixels());
  for (float& each : values) each = tiny ? 2 * each - 1 : each;
  return values;
}

// The VAE changes every pixel a little, so those outside the mask are taken from the picture.
void keep_unmasked(const RunningJob& run, Bytes& picture) {
  for (Index at = 0; at < 3 * run.pixels(); ++at) {
    const int share = run.job.mask[at / 3];
    picture[at] = std::uint8_t((picture[at] * share + run.job.image[at] * (255 - share) + 127) / 255);
  }
}

Floats rough_colours(const RunningJob& run, const Floats& latent) {
  const Json& colours = run.bundle.settings["colours"];
  Floats values(std::size_t(3 * run.plan.cells()));
  for (Index at = 0; at < length(values); ++at) {
    values[at] = float(colours.at(3 * kLatentChannels + at % 3).number());
    for (Index channel = 0; channel < kLatentChannels; ++channel) {
      values[at] += latent[at / 3 * kLatentChannels + channel] * float(colours.at(3 * channel + at % 3).number());
    }
  }
  return values;
}

}  // namespace

Canvas encode_pictures(const RunningJob& run) {
  Canvas canvas;
  if (!run.plan.encoding) return canvas;
  Phase phase(*run.plan.encoding, run.context);
  if (run.job.image) canvas.source = encode_picture(run, phase[0], false);
  if (run.training.inpaints) canvas.surroundings = encode_picture(run, phase[0], true);
  run.report(IMPASTO_STAGE_ENCODING, length(run.plan.text) + 1, length(run.plan.text) + 1);
  return canvas;
}

Bytes decode(const RunningJob& run, const Floats& latent) {
  Phase phase(run.plan.decoding, run.context);
  run.report(IMPASTO_STAGE_DECODING, 0, 1);
  Bytes picture = as_pixels(
      run.finite(run_decoder(run, phase[0], latent, run.job.taesd_decodes), run.job.taesd_decodes ? "TAESD" : "VAE"));
  run.report(IMPASTO_STAGE_DECODING, 1, 1);
  if (run.job.mask) keep_unmasked(run, picture);
  return picture;
}

void preview(const RunningJob& run, Phase& phase, const Floats& estimate, Index done) {
  if (!run.job.on_preview || done % run.job.preview_every) return;
  const Index last = length(run.plan.sampling.programs) - 1, scale = run.job.taesd_previews ? 1 : 8;
  const Floats values =
      run.job.taesd_previews ? run_decoder(run, phase[last], estimate, true) : rough_colours(run, estimate);
  if (!all_finite(values)) return;
  run.job.on_preview(run.job.user, std::int32_t(done), as_pixels(values).data(),
                     std::int32_t(run.plan.size.width / scale), std::int32_t(run.plan.size.height / scale));
}

}  // namespace impasto
