#include "library/job_plan.h"

#include <algorithm>

namespace impasto {
namespace {

// For each pixel: a picture as floats and as bytes, and the sampler's dozen latents.
constexpr Index kPictureBytes = 16, kLatentBytes = 4;
constexpr Index kChunkBytes = 3 * kChunkLength * 2048 * 4;  // SDXL's encoding: kept, joined, and paired

const impasto_job& checked(const impasto_job& job) {
  const auto require = [](bool holds, const char* message) {
    if (!holds) fail(IMPASTO_INVALID_ARGUMENT, {message});
  };
  require(job.sampler >= 0 && job.sampler <= IMPASTO_SAMPLER_LCM, "Unknown sampler. Pass an IMPASTO_SAMPLER_.");
  require(job.rng == IMPASTO_RNG_PHILOX || job.rng == IMPASTO_RNG_CPU, "Unknown rng. Pass an IMPASTO_RNG_.");
  require(job.cfg_scale >= 0 && job.cfg_scale <= 100, "The cfg_scale must be from 0 to 100.");
  require(job.strength >= 0 && job.strength <= 1, "The strength must be from 0 to 1.");
  require(job.preview_every >= 1, "preview_every must be at least 1. For no previews, leave out on_preview.");
  require(job.image || !job.mask, "A mask was given without an image. Add the picture to repaint.");
  require(!job.reserved, "The job's field `reserved` must be 0.");
  return job;
}

Size size_of(const Bundle& bundle, const impasto_job& job) {
  if (!job.width && !job.height) return bundle.sizes[0];
  std::string names;
  for (const Size& size : bundle.sizes) {
    if (size.width == job.width && size.height == job.height) return size;
    names += joined({names.empty() ? "" : ", ", size.name()});
  }
  fail(IMPASTO_INVALID_ARGUMENT, {"The bundle has no plans for ", Size{job.width, job.height}.name(), ". Choose from ",
                                  names, ", or export it with that --size."});
}

Index clip_skip_of(const Bundle& bundle, Index asked) {
  const Json& skips = bundle.settings["clip_skips"];
  if (asked < 1 || asked > length(skips.items())) {
    fail(IMPASTO_INVALID_ARGUMENT, {"The clip_skip must be from 1 to ", length(skips.items()), "."});
  }
  return skips.at(asked - 1).integer();
}

bool spills(const Program& program) {
  return std::any_of(program.routines.begin(), program.routines.end(),
                     [](const Routine& own) { return own.spill_bytes; });
}

}  // namespace

JobPlan::JobPlan(Model& model, const impasto_job& asked)
    : job(checked(asked)),
      size(size_of(*model.bundle, job)),
      schedule(*model.bundle, job, model.checkpoint.training.zero_terminal_snr),
      model_(model),
      fitter_(*model.bundle, model.sources, model.cap) {
  const Bundle& bundle = *model.bundle;
  const auto is_repainted = [](std::uint8_t level) { return level >= kRepainted; };
  if (job.mask && std::none_of(job.mask, job.mask + size.width * size.height, is_repainted)) {
    fail(IMPASTO_INVALID_ARGUMENT, {"The mask marks nothing to repaint. Make the parts that should change 255."});
  }
  read_prompts();
  for (const TextEncoder& encoder : bundle.encoders) {
    const Network& network = bundle.networks[bundle.tensors[encoder.token_table].network];
    text_programs.push_back(joined({network.name, "-", clip_skip_of(bundle, job.clip_skip)}));
    text.push_back(choose(network.title, {{text_programs.back()}}, 0));
  }
  if (job.image || model.checkpoint.training.inpaints) {
    encoding = choose("VAE's encoder", pixel_ways("encoder"), kPictureBytes);
  }
  sampling = choose("UNet", sampling_ways(), job.on_preview && job.taesd_previews ? kPictureBytes : 0);
  decoding = choose("decoder", pixel_ways(job.taesd_decodes ? "taesd" : "decoder"), kPictureBytes);
  if (least_cap_) {
    fail(IMPASTO_OUT_OF_MEMORY, {"This job at ", size.name(), " needs at least ", mebibytes(least_cap_),
                                 ", and max_memory allows ", model.cap >> 20, " MiB. Raise it",
                                 model.cpu.can_spill() ? "" : ", or set `cache_folder` so that a decode can spill",
                                 ", or choose a smaller size."});
  }
  paired = ends_with(sampling.programs[0].name, "paired");
}

void JobPlan::read_prompts() {
  const Training& training = model_.checkpoint.training;
  const bool guided = job.cfg_scale > 1 && !training.embeds_cfg_scale;
  sides.push_back({parse_prompt(model_.tokenizer, job.prompt), guided ? job.cfg_scale : 1, false});
  Prompt negative = parse_prompt(model_.tokenizer, job.negative_prompt);
  if (guided) {
    const bool zeroed = negative.blank && training.zero_empty_negative;
    sides.push_back({std::move(negative), 1 - job.cfg_scale, zeroed});
  } else if (!negative.blank) {
    notes.push_back("The negative prompt has no effect at guidance 1 or less, or where guidance is distilled.");
  }
  const Index most = model_.bundle->settings["chunks"].integer();
  for (const Side& side : sides) {
    if (const Index chunks = length(side.prompt.chunks); chunks > most) {
      fail(IMPASTO_INVALID_ARGUMENT,
           {"The prompt takes ", chunks, " chunks of 75 tokens, and the bundle has plans for ", most,
            ". Shorten it, or export with --max-tokens ", chunks * kChunkTokens, "."});
    }
    if (const std::string& mark = side.prompt.unread_mark; !mark.empty()) {
      fail(IMPASTO_UNSUPPORTED, {"The library does not read AND, [a:b:0.5], [a|b], {a|b}, comments or embeddings. ",
                                 "Take that out of the prompt, or write \\", mark, " if it is text."});
    }
  }
}

std::vector<JobPlan::Way> JobPlan::sampling_ways() const {
  const Index first = length(sides[0].prompt.chunks), last = length(sides.back().prompt.chunks);
  const auto unet = [&](Index chunks, const char* way) { return joined({size.name(), "/unet-", chunks, "-", way}); };
  std::vector<Way> ways;
  if (sides.size() == 2 && first == last) ways.push_back({unet(first, "paired")});
  for (const char* way : {"single", "lean"}) {
    ways.push_back({unet(first, way)});
    if (sides.size() == 2) ways.back().push_back(unet(last, way));
  }
  if (job.on_preview && job.taesd_previews) {
    model_.checkpoint.require("taesd");
    for (Way& way : ways) way.push_back(size.name() + "/taesd");
  }
  return ways;
}

std::vector<JobPlan::Way> JobPlan::pixel_ways(const std::string& network) const {
  model_.checkpoint.require(network);
  std::vector<Way> ways{{size.name() + "/" + network}};
  while (model_.cpu.can_spill()) {
    const std::string name = joined({ways[0][0], "-spilling", length(ways)});
    if (!model_.bundle->has_program(model_.cpu.folder() + name)) break;
    ways.push_back({name});
  }
  return ways;
}

// The way that moves the fewest bytes to and from files. Of equals, the first is the fastest.
std::optional<Fit> JobPlan::cheapest(Backend& backend, const std::vector<Way>& ways, Index other_bytes) {
  std::optional<Fit> best;
  for (const Way& way : ways) {
    if (best && best->streamed.empty()) break;
    if (&way != &ways[0] && !model_.bundle->has_program(backend.folder() + way[0])) continue;  // only the CPU spills
    std::vector<Program> programs;
    for (const std::string& name : way) programs.push_back(model_.bundle->program(backend.folder() + name));
    std::optional<Fit> own = fitter_.fit(backend, std::move(programs), other_bytes);
    if (own && (!best || own->moved_bytes < best->moved_bytes)) best = std::move(own);
  }
  return best;
}

Fit JobPlan::choose(const std::string& title, const std::vector<Way>& ways, Index pixel_bytes) {
  Index other_bytes = model_.reserve_bytes() + (pixel_bytes + kLatentBytes) * size.width * size.height;
  for (const Side& side : sides) other_bytes += kChunkBytes * length(side.prompt.chunks);
  std::optional<Fit> fit = model_.opencl ? cheapest(*model_.opencl, ways, other_bytes) : std::nullopt;
  if (!fit) {
    fit = cheapest(model_.cpu, ways, other_bytes);
    if (model_.opencl) notes.push_back(joined({"The ", title, " does not fit OpenCL's memory, so the CPU runs it."}));
  }
  const Index least = fitter_.take_least_cap();
  if (!fit) {
    least_cap_ = std::max(least_cap_, least);
    return {};
  }
  Index streamed = 0;
  for (const auto& each : fit->streamed) streamed += each.second;
  if (streamed) {
    notes.push_back(joined({"To fit, ", mebibytes(streamed), " of the ", title, "'s weights are read at each use."}));
  }
  if (spills(fit->programs[0])) {
    notes.push_back(joined({"To fit, the ", title, " keeps its largest layers in a file."}));
  }
  return std::move(*fit);
}

std::vector<const Fit*> JobPlan::phases() const {
  std::vector<const Fit*> all;
  for (const Fit& each : text) all.push_back(&each);
  if (encoding) all.push_back(&*encoding);
  all.insert(all.end(), {&sampling, &decoding});
  return all;
}

Index JobPlan::peak_bytes() const {
  HeldWeights held = held_in(model_.store);
  Index peak = 0;
  for (const Fit* const phase : phases()) peak = std::max(peak, admit(*phase, held));
  return peak;
}

}  // namespace impasto
