// The part of OpenCL 1.2 that the library calls. It is declared here, so building needs neither headers nor a loader.
#pragma once

#include <cstddef>
#include <cstdint>

namespace impasto::cl {

using Handle = void*;
using Int = std::int32_t;
using Uint = std::uint32_t;
using Ulong = std::uint64_t;
using Size = std::size_t;

constexpr Ulong kCpu = 2, kAllDevices = 0xffffffff, kReadWrite = 1;
enum Query : Uint {
  kDeviceType = 0x1000,
  kComputeUnits = 0x1002,
  kLargestGroup = 0x1004,
  kMegahertz = 0x100c,
  kLargestAllocation = 0x1010,
  kGlobalMemory = 0x101f,
  kLocalMemory = 0x1023,
  kAvailable = 0x1027,
  kCompilerAvailable = 0x1028,
  kDeviceName = 0x102b,
  kDriverVersion = 0x102d,
  kDeviceVersion = 0x102f,
  kSharesHostMemory = 0x1035,
  kBinarySizes = 0x1165,
  kBinaries = 0x1166,
  kBuildLog = 0x1183,
  kKernelLargestGroup = 0x11b0,
  kKernelLocalMemory = 0x11b2,
};

#define IMPASTO_OPENCL_FUNCTIONS(X)                                                                              \
  X(GetPlatformIDs, Int, Uint, Handle*, Uint*)                                                                   \
  X(GetDeviceIDs, Int, Handle, Ulong, Uint, Handle*, Uint*)                                                      \
  X(GetDeviceInfo, Int, Handle, Uint, Size, void*, Size*)                                                        \
  X(CreateContext, Handle, const std::intptr_t*, Uint, const Handle*, void*, void*, Int*)                        \
  X(CreateCommandQueue, Handle, Handle, Handle, Ulong, Int*)                                                     \
  X(CreateBuffer, Handle, Handle, Ulong, Size, void*, Int*)                                                      \
  X(EnqueueWriteBuffer, Int, Handle, Handle, Uint, Size, Size, const void*, Uint, const Handle*, Handle*)        \
  X(EnqueueReadBuffer, Int, Handle, Handle, Uint, Size, Size, void*, Uint, const Handle*, Handle*)               \
  X(CreateProgramWithSource, Handle, Handle, Uint, const char**, const Size*, Int*)                              \
  X(CreateProgramWithBinary, Handle, Handle, Uint, const Handle*, const Size*, const std::uint8_t**, Int*, Int*) \
  X(BuildProgram, Int, Handle, Uint, const Handle*, const char*, void*, void*)                                   \
  X(GetProgramBuildInfo, Int, Handle, Handle, Uint, Size, void*, Size*)                                          \
  X(GetProgramInfo, Int, Handle, Uint, Size, void*, Size*)                                                       \
  X(CreateKernel, Handle, Handle, const char*, Int*)                                                             \
  X(GetKernelWorkGroupInfo, Int, Handle, Handle, Uint, Size, void*, Size*)                                       \
  X(SetKernelArg, Int, Handle, Uint, Size, const void*)                                                          \
  X(EnqueueNDRangeKernel, Int, Handle, Handle, Uint, const Size*, const Size*, const Size*, Uint, const Handle*, \
    Handle*)                                                                                                     \
  X(Flush, Int, Handle)                                                                                          \
  X(Finish, Int, Handle)                                                                                         \
  X(ReleaseMemObject, Int, Handle)                                                                               \
  X(ReleaseKernel, Int, Handle)                                                                                  \
  X(ReleaseProgram, Int, Handle)                                                                                 \
  X(ReleaseCommandQueue, Int, Handle)                                                                            \
  X(ReleaseContext, Int, Handle)

struct Functions {
#define IMPASTO_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__);
  IMPASTO_OPENCL_FUNCTIONS(IMPASTO_DECLARE)
#undef IMPASTO_DECLARE
};

}  // namespace impasto::cl
