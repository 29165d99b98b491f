// A model's files, matched with a bundle's tensors.
#pragma once

#include <functional>
#include <list>
#include <optional>

#include "library/tensor_file.h"
#include "library/weight_reader.h"

namespace impasto {

using Notify = std::function<void(const std::string&)>;

struct Training {
  bool predicts_v, zero_terminal_snr, zero_empty_negative;
  bool inpaints;          // whether it is also shown a mask and the picture around that
  bool embeds_cfg_scale;  // whether guidance is distilled into it
  float latent_scale;
};

class Checkpoint {
 public:
  Checkpoint(const Bundle& bundle, const impasto_model_options& options, const Notify& note);

  // Throws if the files lack this network, which only some jobs need.
  void require(const std::string& network) const;

  std::string name;
  Sources sources;
  Training training{};

 private:
  void bind(const std::string& network, const TensorFile& file, const NumberType* quantised);
  void read_training(const TensorFile& file, std::int32_t prediction, const Notify& note);
  bool seems_to_predict_v(const TensorFile& file, const Notify& note) const;
  void read_record(const TensorFile& file);

  const Bundle& bundle_;
  std::list<TensorFile> files_;
  std::map<std::string, Error> lacking_;
};

// What a file is if its names give it away, such as "FLUX" or "a LoRA", or else nothing.
std::string kind_of(const Bundle& bundle, const TensorFile& file);

}  // namespace impasto
