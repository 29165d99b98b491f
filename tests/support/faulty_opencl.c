/* The system's OpenCL loader with one fault, which a macro chooses. What is not
 * defined here is the loader's own. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>

#define REAL(name)                                                             \
  ((__typeof__(name) *)dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), #name))

#ifdef CRASH_ON_LOAD
__attribute__((constructor)) static void crash(void) { raise(SIGKILL); }
#else

int clGetDeviceInfo(void *device, uint32_t query, size_t size, void *value,
                    size_t *written) {
  const int status = REAL(clGetDeviceInfo)(device, query, size, value, written);
#ifdef POSE_AS_GPU
  if (query == 0x1000)
    *(uint64_t *)value = 4;
#endif
#ifdef LARGEST_BUFFER
  if (query == 0x1010)
    *(uint64_t *)value = LARGEST_BUFFER;
#endif
#ifdef GLOBAL_MEMORY
  if (query == 0x101f)
    *(uint64_t *)value = GLOBAL_MEMORY;
#endif
  return status;
}

#ifdef LARGEST_BUFFER
void *clCreateBuffer(void *context, uint64_t flags, size_t size, void *host,
                     int *status) {
  if (size > LARGEST_BUFFER)
    raise(SIGKILL);
  return REAL(clCreateBuffer)(context, flags, size, host, status);
}
#endif

#ifdef CRASH_ON_SOURCE
void *clCreateProgramWithSource(void *context, uint32_t count,
                                const char **texts, const size_t *sizes,
                                int *status) {
  if (strstr(texts[0], CRASH_ON_SOURCE))
    raise(SIGKILL);
  return REAL(clCreateProgramWithSource)(context, count, texts, sizes, status);
}
#endif

#ifdef FAIL_AT_LAUNCH
int clEnqueueNDRangeKernel(void *queue, void *kernel, uint32_t axes,
                           const size_t *offset, const size_t *size,
                           const size_t *group, uint32_t waits,
                           const void *events, void *event) {
  static int launches;
  if (++launches >= FAIL_AT_LAUNCH)
    return -5;
  return REAL(clEnqueueNDRangeKernel)(queue, kernel, axes, offset, size, group,
                                      waits, events, event);
}
#endif

#endif
