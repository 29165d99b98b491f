#include "library/file.h"

#include <sys/stat.h>

#include <cerrno>
#include <random>
#include <system_error>

#ifdef _WIN32
#include <direct.h>
#include <io.h>
#include <windows.h>
#else
#include <unistd.h>
#endif

namespace impasto {

#ifdef _WIN32
std::wstring native_path(const std::string& path) {
  std::wstring wide(path.size(), L'\0');
  wide.resize(std::size_t(MultiByteToWideChar(CP_UTF8, 0, path.data(), int(path.size()), &wide[0], int(wide.size()))));
  return wide;
}
#endif

namespace {

#ifdef _WIN32
using FileStatus = struct _stat64;
constexpr const char* kTemporaryMode = "w+bD";
bool status_of(const std::string& path, FileStatus& status) { return !_wstat64(native_path(path).c_str(), &status); }
std::FILE* open_stream(const std::string& path, const std::string& mode) {
  return _wfopen(native_path(path).c_str(), native_path(mode + "N").c_str());
}
bool seek_stream(std::FILE* stream, Index offset) { return !_fseeki64(stream, offset, SEEK_SET); }
void sync_stream(std::FILE* stream) { _commit(_fileno(stream)); }
void make_folder(const std::string& path) { _wmkdir(native_path(path).c_str()); }
void remove_file(const std::string& path) { _wremove(native_path(path).c_str()); }
bool rename_file(const std::string& from, const std::string& to) {
  return MoveFileExW(native_path(from).c_str(), native_path(to).c_str(), MOVEFILE_REPLACE_EXISTING);
}
#else
using FileStatus = struct stat;
constexpr const char* kTemporaryMode = "w+bx";
bool status_of(const std::string& path, FileStatus& status) { return !stat(path.c_str(), &status); }
std::FILE* open_stream(const std::string& path, const std::string& mode) {
  return std::fopen(path.c_str(), (mode + "e").c_str());
}
bool seek_stream(std::FILE* stream, Index offset) { return !fseeko(stream, offset, SEEK_SET); }
void sync_stream(std::FILE* stream) { fsync(fileno(stream)); }
void make_folder(const std::string& path) { mkdir(path.c_str(), 0700); }
void remove_file(const std::string& path) { unlink(path.c_str()); }
bool rename_file(const std::string& from, const std::string& to) { return !std::rename(from.c_str(), to.c_str()); }
#endif

std::string unique_ending() {
  std::random_device random;
  return joined({".", Index(random()), "-", Index(random()), ".tmp"});
}

}  // namespace

File::File(const std::string& path, const char* mode) : path_(path) {
  if (FileStatus status; status_of(path, status)) {
    // Opening a pipe would wait for ever.
    if ((status.st_mode & S_IFMT) != S_IFREG) fail(IMPASTO_IO_ERROR, {path, " is not a file. Name a single file."});
    size_ = status.st_size, modified_ = status.st_mtime;
  }
  stream_.reset(open_stream(path, mode));
  if (!stream_) fail_to("open");
  std::setvbuf(stream_.get(), nullptr, _IONBF, 0);
}

std::unique_ptr<File> File::temporary(const std::string& folder) {
  std::unique_ptr<File> file(new File(folder + "/spill" + unique_ending(), kTemporaryMode));
  remove_file(file->path_);  // Windows refuses, and goes by the mode
  return file;
}

void File::fail_to(const char* verb) const {
  const std::string cause = std::generic_category().message(errno);
  fail(IMPASTO_IO_ERROR, {"Cannot ", verb, " ", path_, ": ", cause, "."});
}

void File::seek(Index offset) const {
  std::clearerr(stream_.get());
  if (!seek_stream(stream_.get(), offset)) fail_to("seek in");
}

void File::read(Index offset, void* to, Index bytes) const {
  const std::lock_guard<std::mutex> turn(turn_);
  seek(offset);
  if (!bytes || Index(std::fread(to, 1, std::size_t(bytes), stream_.get())) == bytes) return;
  if (std::ferror(stream_.get())) fail_to("read");
  fail(IMPASTO_DAMAGED_FILE, {name(), " has been cut short since it was opened. Download it again."});
}

void File::write(Index offset, const void* from, Index bytes) {
  const std::lock_guard<std::mutex> turn(turn_);
  seek(offset);
  if (bytes && Index(std::fwrite(from, 1, std::size_t(bytes), stream_.get())) != bytes) fail_to("write");
}

Bytes File::read_all(Index most_bytes) const {
  expect(size_ <= most_bytes, "it is far too large");
  Bytes all(std::size_t(size_), 0);
  read(0, all.data(), size_);
  return all;
}

bool try_append(const std::string& path, const Bytes& data) {
  try {
    File file(path, "ab");
    file.write(file.size(), data.data(), length(data));
    sync_stream(file.stream_.get());
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool try_replace(const std::string& path, const Bytes& data) {
  const std::string staged = path + unique_ending();
  if (try_append(staged, data) && rename_file(staged, path)) return true;
  remove_file(staged);
  return false;
}

void try_remove(const std::string& path) { remove_file(path); }

Index size_or_zero(const std::string& path) {
  FileStatus status;
  return status_of(path, status) ? Index(status.st_size) : 0;
}

void require_folder(const std::string& path) {
  make_folder(path);
  if (FileStatus status; !status_of(path + "/.", status) || (status.st_mode & S_IFMT) != S_IFDIR) {
    fail(IMPASTO_IO_ERROR, {"The cache folder ", path, " cannot be made. Name one in a folder that exists."});
  }
}

}  // namespace impasto
