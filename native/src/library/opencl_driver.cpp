#include "library/opencl_driver.h"

#include <algorithm>
#include <cstring>

#include "library/archive.h"
#include "library/file.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace impasto {
namespace {

constexpr const char* kBuildOptions = "-cl-std=CL1.2 -cl-mad-enable";
constexpr Index kMostBytes = (Index{4} << 30) - (1 << 20);  // the kernels' offsets have 32 bits
constexpr cl::Uint kMostListed = 16;

// Android has no loader: a phone's maker leaves a driver among its own libraries.
constexpr const char* kUsualLibraries[] = {
#if defined(_WIN32)
    "OpenCL.dll",
#elif defined(__APPLE__)
    "/System/Library/Frameworks/OpenCL.framework/OpenCL",
#elif defined(__ANDROID__)
    "libOpenCL.so",
    "libOpenCL-pixel.so",
    "libGLES_mali.so",
    "libPVROCL.so",
    "/vendor/lib64/libOpenCL.so",
    "/system/vendor/lib64/libOpenCL.so",
    "/vendor/lib64/egl/libGLES_mali.so",
    "/system/vendor/lib64/egl/libGLES_mali.so",
    "/vendor/lib64/libPVROCL.so",
    "/system/vendor/lib64/libPVROCL.so",
#else
    "libOpenCL.so.1",
    "libOpenCL.so",
#endif
};

// A driver is never unloaded, since its threads may outlive its contexts.
#ifdef _WIN32
void* load_library(const char* path) {
  return LoadLibraryExW(native_path(path).c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}
void* find_function(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}
#else
void* load_library(const char* path) { return dlopen(path, RTLD_NOW | RTLD_LOCAL); }
void* find_function(void* library, const char* name) { return dlsym(library, name); }
#endif

bool load_functions(const char* path, cl::Functions& api) {
  void* const library = load_library(path);
  bool whole = library != nullptr;
#define IMPASTO_LOAD(name, ...) \
  whole = whole && (api.name = reinterpret_cast<decltype(api.name)>(find_function(library, "cl" #name)));
  IMPASTO_OPENCL_FUNCTIONS(IMPASTO_LOAD)
#undef IMPASTO_LOAD
  return whole;
}

}  // namespace

std::string digest(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const char each : text) hash = (hash ^ std::uint8_t(each)) * 0x100000001b3;
  std::string digits;
  for (int shift = 60; shift >= 0; shift -= 4) digits += "0123456789abcdef"[hash >> shift & 15];
  return digits;
}

void OpenClDriver::check(cl::Int status, const char* doing) {
  if (status) throw DriverError(joined({"the driver gave error ", status, " while ", doing}));
}

OpenClDriver::OpenClDriver(const char* library, std::string cache_folder) {
  std::vector<const char*> paths(std::begin(kUsualLibraries), std::end(kUsualLibraries));
  if (library) paths = {library};
  bool loaded = false;
  for (auto path = paths.begin(); path != paths.end() && !device_; ++path) {
    if (load_functions(*path, api)) loaded = true, choose_device();
  }
  if (!device_) throw DriverError(loaded ? "no driver has a device" : joined({"no driver loads, such as ", paths[0]}));

  name = excerpt(text(cl::kDeviceName));
  is_cpu = number(device_, cl::kDeviceType) & cl::kCpu;
  largest_allocation = std::min(number(device_, cl::kLargestAllocation), kMostBytes);
  memory_bytes = number(device_, cl::kGlobalMemory);
  // A tenth of a second's work, as in backends/opencl/device.py: far below any display's watchdog.
  const Index megahertz = std::max<Index>(number(device_, cl::kMegahertz), 300);
  flops_per_launch = 1.6e6 * double(std::max<Index>(number(device_, cl::kComputeUnits), 1) * megahertz);
  // Mali's drivers name their release in the device's version.
  cache_prefix_ =
      joined({cache_folder, "/opencl-", digest(name + text(cl::kDriverVersion) + text(cl::kDeviceVersion)), "-"});

  cl::Int status = 0;
  context_ = {api.CreateContext(nullptr, 1, &device_, nullptr, nullptr, &status), api.ReleaseContext};
  check(status, "opening the device");
  queue_ = {api.CreateCommandQueue(context_.get(), device_, 0, &status), api.ReleaseCommandQueue};
  check(status, "opening the device");
}

void OpenClDriver::choose_device() {
  cl::Handle platforms[kMostListed], devices[kMostListed];
  cl::Uint platform_count = 0, count = 0;
  if (api.GetPlatformIDs(kMostListed, platforms, &platform_count)) return;
  const auto rank = [&](cl::Handle device) {
    return std::pair(number(device, cl::kDeviceType) & cl::kCpu, number(device, cl::kSharesHostMemory));
  };
  for (cl::Uint platform = 0; platform < std::min(platform_count, kMostListed); ++platform) {
    if (api.GetDeviceIDs(platforms[platform], cl::kAllDevices, kMostListed, devices, &count)) continue;
    for (cl::Uint index = 0; index < std::min(count, kMostListed); ++index) {
      const bool usable = number(devices[index], cl::kAvailable) && number(devices[index], cl::kCompilerAvailable);
      if (usable && (!device_ || rank(devices[index]) < rank(device_))) device_ = devices[index];
    }
  }
}

// A number of any width, or 0 if the driver does not know it.
Index OpenClDriver::number(cl::Handle device, cl::Query query) const {
  cl::Ulong value = 0;
  return api.GetDeviceInfo(device, query, sizeof value, &value, nullptr) ? 0 : Index(value & ~cl::Ulong{0} >> 2);
}

std::string OpenClDriver::text(cl::Query query) const {
  char found[1024] = {};
  api.GetDeviceInfo(device_, query, sizeof found - 1, found, nullptr);
  return found;
}

OpenClDriver::Owned OpenClDriver::allocate(Index bytes) const {
  cl::Int status = 0;
  Owned buffer(api.CreateBuffer(context_.get(), cl::kReadWrite, cl::Size(bytes), nullptr, &status),
               api.ReleaseMemObject);
  check(status, "allocating memory");
  return buffer;
}

// Drivers crash on damaged binaries, so each is kept behind its checksum.
OpenClDriver::Owned OpenClDriver::load_binary(const std::string& path) const try {
  const Bytes stored = File(path).read_all(64 << 20);
  ByteReader reader(stored.data(), length(stored));
  const std::uint64_t crc = reader.number(4);
  const cl::Size size = cl::Size(reader.left());
  const std::uint8_t* binary = reader.skip(reader.left());
  expect(size && crc == crc32(binary, Index(size)), "");
  cl::Int status = 0;
  Owned program(api.CreateProgramWithBinary(context_.get(), 1, &device_, &size, &binary, nullptr, &status),
                api.ReleaseProgram);
  check(status, "");
  check(api.BuildProgram(program.get(), 1, &device_, kBuildOptions, nullptr, nullptr), "");
  return program;
} catch (const std::runtime_error&) {
  return {nullptr, nullptr};
}

OpenClDriver::Owned OpenClDriver::compile(const std::string& source, const std::string& kernel,
                                          const std::string& path) const {
  cl::Int status = 0;
  const char* characters = source.c_str();
  Owned program(api.CreateProgramWithSource(context_.get(), 1, &characters, nullptr, &status), api.ReleaseProgram);
  check(status, "reading a kernel");
  cl::Size size = 0;
  if (api.BuildProgram(program.get(), 1, &device_, kBuildOptions, nullptr, nullptr)) {
    api.GetProgramBuildInfo(program.get(), device_, cl::kBuildLog, 0, nullptr, &size);
    std::string log(size, '\0');
    api.GetProgramBuildInfo(program.get(), device_, cl::kBuildLog, size, log.data(), nullptr);
    throw DriverError(joined({"kernel ", excerpt(kernel), " does not build: ", excerpt(log.c_str())}));
  }
  if (api.GetProgramInfo(program.get(), cl::kBinarySizes, sizeof size, &size, nullptr) || !size) return program;
  Bytes stored(4 + size);
  std::uint8_t* binary = stored.data() + 4;
  if (api.GetProgramInfo(program.get(), cl::kBinaries, sizeof binary, &binary, nullptr)) return program;
  const std::uint32_t crc = crc32(binary, Index(size));
  std::memcpy(stored.data(), &crc, 4);
  try_replace(path, stored);  // a failure only costs the next start some time
  return program;
}

OpenClDriver::Owned OpenClDriver::build(const std::string& source, const std::string& kernel, Index threads) const {
  const std::string path = cache_file(digest(source) + ".bin");
  Owned program = load_binary(path);
  if (!program) program = compile(source, kernel, path);
  cl::Int status = 0;
  Owned built(api.CreateKernel(program.get(), kernel.c_str(), &status), api.ReleaseKernel);  // it holds its program
  check(status, "making a kernel");
  cl::Size most = 0;
  cl::Ulong local = 0;
  check(api.GetKernelWorkGroupInfo(built.get(), device_, cl::kKernelLargestGroup, sizeof most, &most, nullptr) |
            api.GetKernelWorkGroupInfo(built.get(), device_, cl::kKernelLocalMemory, sizeof local, &local, nullptr),
        "asking for a kernel's limits");
  if (Index(most) < threads || Index(local) > number(device_, cl::kLocalMemory)) {
    throw DriverError(joined({"kernel ", excerpt(kernel), " needs ", threads, " threads and ", Index(local),
                              " bytes of local memory, which is more than the device allows"}));
  }
  return built;
}

}  // namespace impasto
