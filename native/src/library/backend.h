// What runs a bundle's programs: the CPU, or an OpenCL device.
#pragma once

#include <functional>
#include <limits>

#include "library/weight_reader.h"

namespace impasto {

constexpr Index kUnlimited = std::numeric_limits<Index>::max() / 2;

// Callers stay within `bytes`.
class Memory {
 public:
  explicit Memory(Index size) : bytes(size) {}
  virtual ~Memory() = default;
  virtual std::uint8_t* host() { return nullptr; }  // where the host can address it
  virtual void write(Index offset, const void* from, Index count) = 0;
  virtual void read(Index offset, void* to, Index count) = 0;

  const Index bytes;
};

struct Place {
  Memory* memory;
  Index offset, bytes;
};

// Says where a list's operands lie, as its steps are read in order.
class Addresses {
 public:
  virtual Place locate(Index buffer, Index offset) = 0;
  // Ends a step, and gives the type of the matrix that it reads, if it reads one.
  virtual const NumberType* end_step() = 0;

 protected:
  ~Addresses() = default;
};

class LinkedRoutine {
 public:
  virtual ~LinkedRoutine() = default;
  virtual void run(const std::function<void(Index step)>& before) = 0;
};

struct BackendLimits {
  Index largest_buffer = kUnlimited, all_buffers = kUnlimited;
  bool addressable = true;  // whether the host can address its memory; if not, weights pass through a copy
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string folder() const = 0;  // of its programs in a bundle
  virtual BackendLimits limits() const = 0;
  virtual std::unique_ptr<Memory> allocate(Index bytes) = 0;
  virtual Index packed_bytes(const Weight& weight, const NumberType& type) const = 0;
  // Overwrites the packed bytes. Any thread may call it.
  virtual void pack(const Weight& weight, WeightReader& reader, std::uint8_t* to) const = 0;
  virtual std::unique_ptr<LinkedRoutine> link(const Routine& routine, const std::uint8_t* list,
                                              Addresses& addresses) = 0;
};

}  // namespace impasto
