#pragma once

#include <cstddef>

namespace impasto {

// Zeroed memory straight from the system, so that freeing it gives it back at once, which malloc does not promise.
class Pages {
 public:
  explicit Pages(std::size_t bytes);  // throws std::bad_alloc
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  std::byte* data() const { return data_; }

 private:
  std::size_t bytes_;
  std::byte* data_;
};

}  // namespace impasto
