// Files by their UTF-8 paths. None is mapped: mapped pages count as the app's memory, and crash it if the file shrinks.
#pragma once

#include <cstdio>
#include <memory>
#include <mutex>

#include "library/error.h"

namespace impasto {

class ByteSource {
 public:
  virtual ~ByteSource() = default;
  // Any thread may read at any time.
  virtual void read(Index offset, void* to, Index bytes) const = 0;
};

class File final : public ByteSource {
 public:
  explicit File(const std::string& path) : File(path, "rb") {}
  // An empty file for reading and writing, which goes when it is closed or the process ends.
  static std::unique_ptr<File> temporary(const std::string& folder);

  void read(Index offset, void* to, Index bytes) const override;
  void write(Index offset, const void* from, Index bytes);
  Bytes read_all(Index most_bytes) const;

  const std::string& path() const { return path_; }
  std::string name() const { return path_.substr(path_.find_last_of("/\\") + 1); }
  Index size() const { return size_; }
  Index modified() const { return modified_; }

 private:
  File(const std::string& path, const char* mode);
  friend bool try_append(const std::string&, const Bytes&);
  [[noreturn]] void fail_to(const char* verb) const;
  void seek(Index offset) const;

  struct Closer {
    void operator()(std::FILE* stream) const { std::fclose(stream); }
  };
  std::string path_;
  std::unique_ptr<std::FILE, Closer> stream_;
  Index size_ = 0, modified_ = 0;
  mutable std::mutex turn_;
};

// These are for caches and markers. They say whether they worked.
bool try_append(const std::string& path, const Bytes& data);
bool try_replace(const std::string& path, const Bytes& data);  // readers see the old contents or the new
void try_remove(const std::string& path);
Index size_or_zero(const std::string& path);

// Makes the folder if its parent exists.
void require_folder(const std::string& path);

#ifdef _WIN32
std::wstring native_path(const std::string& path);
#endif

}  // namespace impasto
