#include "pages.h"

#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace impasto {

#ifdef _WIN32

Pages::Pages(std::size_t bytes) : bytes_(bytes ? bytes : 1) {
  data_ = static_cast<std::byte*>(VirtualAlloc(nullptr, bytes_, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
  if (!data_) throw std::bad_alloc();
}

Pages::~Pages() { VirtualFree(data_, 0, MEM_RELEASE); }

#else

Pages::Pages(std::size_t bytes) : bytes_(bytes ? bytes : 1) {
  void* address = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(address, bytes_, MADV_HUGEPAGE);  // blocks of a few MiB overflow the TLB in 4 KiB pages
#endif
  data_ = static_cast<std::byte*>(address);
}

Pages::~Pages() { munmap(data_, bytes_); }

#endif

}  // namespace impasto
