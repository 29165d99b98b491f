// An app cannot try a driver in a child process. So a file stands while the driver is at work, and a start that finds
// it there knows that the process died meanwhile.
#pragma once

#include <mutex>

#include "library/error.h"

namespace impasto {

// Each marker that is left behind makes the file one byte longer.
class CrashMarker {
 public:
  // Throws DriverError if the file cannot be written. While one is `exclusive`, this process's `count` waits.
  CrashMarker(std::string path, bool exclusive);
  ~CrashMarker();
  CrashMarker(const CrashMarker&) = delete;
  CrashMarker& operator=(const CrashMarker&) = delete;

  // How often in a row the process has died under this marker. With `forget`, it is as if it never had.
  static Index count(const std::string& path, bool forget);

 private:
  const std::string path_;
  std::unique_lock<std::recursive_mutex> turn_;
};

}  // namespace impasto
