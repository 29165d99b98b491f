// From prompts to what the UNet is conditioned on.
#include <algorithm>

#include "library/job.h"

namespace impasto {
namespace {

Encoded encode(const RunningJob& run, const TextEncoder& encoder, BoundProgram& program, const Chunk& chunk) {
  const StoredMatrix &tokens = run.model.sources[encoder.token_table].stored,
                     &positions = run.model.sources[encoder.position_table].stored;
  std::vector<Index> ids(kChunkLength, encoder.pad_token);
  ids[0] = kStartToken, ids[1 + chunk.size()] = kEndToken;
  for (std::size_t at = 0; at < chunk.size(); ++at) ids[1 + at] = chunk[at].first;
  const Index width = tokens.columns;
  expect(positions.columns == width && positions.rows == kChunkLength &&
             program.input_floats("embeddings") == kChunkLength * width &&
             *std::max_element(ids.begin(), ids.end()) < tokens.rows,
         "its vocabulary does not suit its text encoder");
  Floats words(std::size_t(kChunkLength * width)), places(words.size());
  Bytes raw;
  for (Index at = 0; at < kChunkLength; ++at) tokens.read(ids[at], 1, &words[at * width], width, raw);
  positions.read(0, kChunkLength, places.data(), width, raw);
  program.write("embeddings", combined(1, words, 1, places));
  program.run(Role::step);

  Encoded result{run.finite(program.read("hidden", length(words)), "text encoder"), {}};
  apply_emphasis(chunk, result.hidden);
  const Index end = std::find(ids.begin(), ids.end(), kEndToken) - ids.begin();
  for (const Port& port : program.program().outputs) {
    const Index floats = port.floats / kChunkLength;
    if (port.name == "projected" && floats) {
      result.pooled = run.finite(program.read({"", port.offset + 4 * end * floats, floats}), "text encoder");
    }
  }
  return result;
}

// The encoders' states side by side, and the last one's pooled state before SDXL's sizes.
Conditioning conditioning(const RunningJob& run, const Side& side, bool negative) {
  const std::vector<Chunk>& chunks =
      (side.zeroed ? run.plan.sides[0] : side).prompt.chunks;  // for zeros, only sizes count
  Conditioning own;
  for (Index row = 0; row < length(side.prompt.chunks) * kChunkLength; ++row) {
    for (const std::string& program : run.plan.text_programs) {
      const Floats& hidden = run.model.encodings.at({program, chunks[side.zeroed ? 0 : row / kChunkLength]}).hidden;
      const auto first = hidden.begin() + row % kChunkLength * (length(hidden) / kChunkLength);
      own.context.insert(own.context.end(), first, first + length(hidden) / kChunkLength);
    }
  }
  own.added = run.model.encodings.at({run.plan.text_programs.back(), chunks[0]}).pooled;
  if (side.zeroed) own = {Floats(own.context.size()), Floats(own.added.size())};
  const Floats sizes = run.bundle.table<float>(run.plan.size.name() + "/added");
  const auto first = sizes.begin() + negative * (length(sizes) / 2);
  own.added.insert(own.added.end(), first, first + length(sizes) / 2);
  return own;
}

}  // namespace

std::vector<Conditioning> encode_prompts(const RunningJob& run) {
  decltype(run.model.encodings) kept;
  for (const std::string& program : run.plan.text_programs) {
    for (const Side& side : run.plan.sides) {
      for (const Chunk& chunk : side.prompt.chunks) kept.insert(run.model.encodings.extract({program, chunk}));
    }
  }
  run.model.encodings = std::move(kept);
  for (Index index = 0; index < length(run.plan.text); ++index) {
    std::optional<Phase> phase;
    for (const Side& side : run.plan.sides) {
      for (const Chunk& chunk : side.prompt.chunks) {
        if (side.zeroed || run.model.encodings.count({run.plan.text_programs[index], chunk})) continue;
        if (!phase) phase.emplace(run.plan.text[index], run.context);
        run.model.encodings.emplace(std::pair(run.plan.text_programs[index], chunk),
                                    encode(run, run.bundle.encoders[index], (*phase)[0], chunk));
      }
    }
    run.report(IMPASTO_STAGE_ENCODING, index + 1, length(run.plan.text) + run.plan.encoding.has_value());
  }
  std::vector<Conditioning> sides;
  for (const Side& side : run.plan.sides) sides.push_back(conditioning(run, side, &side != &run.plan.sides[0]));
  return sides;
}

}  // namespace impasto
