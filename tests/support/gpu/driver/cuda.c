/* A libcuda.so.1 for tests. With -DREAL_HEADER it is compiled against NVIDIA's cuda.h.

It sees the devices whose UUIDs are in CUDA_VISIBLE_DEVICES, and knows one kernel: the probe's.
A test's model calls fakeFail to leave a sticky error in its present context. */

#include <stdint.h>

#include "files.h"

#ifdef REAL_HEADER
#include <cuda.h>
#define CONSTANT(name, value) _Static_assert(name == value, #name)
#else
#define CONSTANT(name, value) enum { name = value }
typedef int CUresult, CUdevice;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream;
typedef unsigned long long CUdeviceptr;
#endif

CONSTANT(CUDA_SUCCESS, 0);
CONSTANT(CUDA_ERROR_INVALID_VALUE, 1);
CONSTANT(CUDA_ERROR_OUT_OF_MEMORY, 2);
CONSTANT(CUDA_ERROR_NOT_INITIALIZED, 3);
CONSTANT(CUDA_ERROR_DEVICE_UNAVAILABLE, 46);
CONSTANT(CUDA_ERROR_NO_DEVICE, 100);
CONSTANT(CUDA_ERROR_INVALID_DEVICE, 101);
CONSTANT(CUDA_ERROR_INVALID_CONTEXT, 201);
CONSTANT(CUDA_ERROR_NOT_FOUND, 500);
CONSTANT(CUDA_ERROR_ILLEGAL_ADDRESS, 700);
CONSTANT(CUDA_ERROR_LAUNCH_FAILED, 719);

#define MAX_DEVICES 16
#define MAX_DEPTH 8

typedef struct { char uuid[TEXT]; int users, sticky; } Context;

static Context contexts[MAX_DEVICES];
static int devices;
static __thread Context *stack[MAX_DEPTH];
static __thread int depth;

static int use(const Context *context, const char *function) {
  if (is_lost(context->uuid)) return CUDA_ERROR_LAUNCH_FAILED;
  return context->sticky ? context->sticky : injected(context->uuid, function);
}

#define TRY(call) do { int error = (call); if (error) return error; } while (0)
#define REQUIRE(condition, error) do { if (!(condition)) return error; } while (0)
#define INITIALIZED REQUIRE(devices, CUDA_ERROR_NOT_INITIALIZED)
#define DEVICE INITIALIZED; REQUIRE(device >= 0 && device < devices, CUDA_ERROR_INVALID_DEVICE)
#define CURRENT \
  INITIALIZED; REQUIRE(depth, CUDA_ERROR_INVALID_CONTEXT); TRY(use(stack[depth - 1], __func__))

void fakeFail(int error) { stack[depth - 1]->sticky = error; }

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(code) case code: *name = #code; return CUDA_SUCCESS
  switch (error) {
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_DEVICE_UNAVAILABLE);
    NAME(CUDA_ERROR_NO_DEVICE);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_LAUNCH_FAILED);
    default: *name = NULL; return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuInit(unsigned flags) {
  char listed[4096], name[TEXT], *rest = listed, *uuid;
  if (devices) return CUDA_SUCCESS;
  const char *variable = getenv("CUDA_VISIBLE_DEVICES");
  snprintf(listed, sizeof listed, "%s", variable ? variable : "");
  if (!variable) text("all", "0", listed);
  note("inits", listed);
  while ((uuid = strsep(&rest, ",")) && devices < MAX_DEVICES) {
    if (!text(uuid, "name", name) || is_lost(uuid) || number(uuid, "mig", 0)) break;
    TRY(injected(uuid, __func__));
    strcpy(contexts[devices++].uuid, uuid);
  }
  return devices ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
  INITIALIZED;
  *count = devices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *out, int device) {
  DEVICE;
  *out = device;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  DEVICE;
  *flags = 0;
  *active = contexts[device].users > 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  DEVICE;
  TRY(injected(contexts[device].uuid, __func__));
  contexts[device].users++;
  *context = (CUcontext)&contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  DEVICE;
  REQUIRE(contexts[device].users, CUDA_ERROR_INVALID_CONTEXT);
  contexts[device].users--;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  INITIALIZED;
  *context = depth ? (CUcontext)stack[depth - 1] : NULL;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  INITIALIZED;
  REQUIRE(context && depth < MAX_DEPTH, CUDA_ERROR_INVALID_VALUE);
  stack[depth++] = (Context *)context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
  INITIALIZED;
  REQUIRE(depth, CUDA_ERROR_INVALID_CONTEXT);
  depth--;
  if (context) *context = (CUcontext)stack[depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
  if (depth) note("synchronizations", stack[depth - 1]->uuid);
  CURRENT;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  CURRENT;
  note("waits", stream == (CUstream)1 ? "legacy" : "other");
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
  CURRENT;
  *address = (uintptr_t)malloc(size);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32_v2(CUdeviceptr address, unsigned value, size_t count) {
  CURRENT;
  while (count--) ((unsigned *)(uintptr_t)address)[count] = value;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH_v2(void *host, CUdeviceptr address, size_t size) {
  CURRENT;
  char count[TEXT];
  snprintf(count, sizeof count, "%zu", size);
  note("downloads", count);
  memcpy(host, (void *)(uintptr_t)address, size);
  if (number(stack[depth - 1]->uuid, "corrupts", 0)) ((char *)host)[size / 2] ^= 1;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  CURRENT;
  *module = (CUmodule)strdup(image);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  char entry[TEXT];
  CURRENT;
  snprintf(entry, sizeof entry, ".entry %s(", name);
  REQUIRE(strstr((char *)module, entry), CUDA_ERROR_NOT_FOUND);
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void **parameters, void **extra) {
  CURRENT;
  REQUIRE(function && threads <= 1024 && !stream && !extra, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1, CUDA_ERROR_INVALID_VALUE);
  unsigned *words = (unsigned *)(uintptr_t) * (CUdeviceptr *)parameters[0];
  for (unsigned index = 0; index < blocks * threads; index++) words[index] = 3 * words[index] + index;
  return CUDA_SUCCESS;
}
