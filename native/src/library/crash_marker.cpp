#include "library/crash_marker.h"

#include "library/file.h"

namespace impasto {
namespace {

std::recursive_mutex& marking() {
  static std::recursive_mutex mutex;
  return mutex;
}

}  // namespace

CrashMarker::CrashMarker(std::string path, bool exclusive) : path_(std::move(path)), turn_(marking(), std::defer_lock) {
  if (exclusive) turn_.lock();
  if (!try_append(path_, {'x'})) throw DriverError("its crash marker " + path_ + " cannot be written");
}

CrashMarker::~CrashMarker() { try_remove(path_); }

Index CrashMarker::count(const std::string& path, bool forget) {
  const std::lock_guard<std::recursive_mutex> turn(marking());
  if (forget) try_remove(path);
  return size_or_zero(path);
}

}  // namespace impasto
