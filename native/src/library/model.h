// A checkpoint on a device, with what stays from one job to the next.
#pragma once

#include "library/checkpoint.h"
#include "library/opencl_backend.h"
#include "library/phase.h"
#include "library/prompt.h"

namespace impasto {

// What a text encoder makes of one chunk.
struct Encoded {
  Floats hidden, pooled;
};

class Model {
 public:
  Model(std::shared_ptr<const Bundle> opened, const impasto_model_options& options);

  // Makes `sources` the checkpoint's with these LoRAs, and drops what was made from other ones.
  void use_loras(const std::vector<impasto_lora>& loras);
  void release_memory();
  // After OpenCL has failed: goes on to its plain kernels, or else to the CPU.
  void fall_back(const DriverError& error);
  const char* device_name() const { return runs_opencl_ ? opencl_name_.c_str() : cpu_name_.c_str(); }
  // All that the model takes but for a job's buffers and weights.
  Index reserve_bytes() const;

  const std::shared_ptr<const Bundle> bundle;
  const Notify note;
  const Index cap;
  const Checkpoint checkpoint;
  const Tokenizer tokenizer;
  Sources sources;
  CpuBackend cpu;
  std::unique_ptr<OpenClBackend> opencl;  // null if the CPU runs all
  WeightStore store;
  std::map<std::pair<std::string, Chunk>, Encoded> encodings;  // the last job's, by program and chunk

 private:
  void open_opencl(const impasto_model_options& options);

  std::list<TensorFile> lora_files_;
  std::string loras_key_, cpu_name_, opencl_name_;
  std::atomic<bool> runs_opencl_{false};
};

}  // namespace impasto
