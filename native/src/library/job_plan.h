// A job that has been checked, with its prompts read and its phases fitted to the cap. Nothing is loaded yet.
#pragma once

#include "library/model.h"
#include "library/sampling.h"

namespace impasto {

constexpr std::uint8_t kRepainted = 128;  // a pixel of the mask this bright has its latent cell repainted

// The prompt or the negative. The estimate is the weighted sum of the sides' predictions.
struct Side {
  Prompt prompt;
  double weight;
  bool zeroed;  // whether its encoding is all zeros, as SDXL's empty negative is
};

class JobPlan {
 public:
  JobPlan(Model& model, const impasto_job& asked);

  Index cells() const { return size.width / 8 * (size.height / 8); }
  // In the order in which they run.
  std::vector<const Fit*> phases() const;
  Index peak_bytes() const;

  const impasto_job job;
  const Size size;
  const Schedule schedule;
  std::vector<Side> sides;
  std::vector<std::string> text_programs;  // one for each text encoder
  std::vector<Fit> text;
  std::optional<Fit> encoding;
  // Its programs are the UNet, then the negative's if that runs by itself, then TAESD if it makes previews.
  Fit sampling;
  Fit decoding;
  bool paired = false;  // whether both sides run in one call
  std::vector<std::string> notes;

 private:
  using Way = std::vector<std::string>;  // the programs of a phase
  void read_prompts();
  std::vector<Way> sampling_ways() const;
  std::vector<Way> pixel_ways(const std::string& network) const;
  Fit choose(const std::string& title, const std::vector<Way>& ways, Index pixel_bytes);
  std::optional<Fit> cheapest(Backend& backend, const std::vector<Way>& ways, Index other_bytes);

  Model& model_;
  Fitter fitter_;
  Index least_cap_ = 0;  // if some phase does not fit
};

}  // namespace impasto
