// A stand-in for libcuda.so.1 with two GPUs. It runs nothing, and prints what it is asked to launch.
#include <cuda.h>
#include <stdio.h>

#define SAY(...) (printf(__VA_ARGS__), fflush(stdout), CUDA_SUCCESS)
#define GIVE(place, value) (*(place) = (value), CUDA_SUCCESS)
// All of 64 bits, so that a handle that passed through an int is noticed.
#define HANDLE(number) ((void *)(0xabc00000000 + (number)))

static int gpu;

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return GIVE(count, 2); }
CUresult cuDeviceGet(CUdevice *device, int number) { return GIVE(device, number); }
CUresult cuCtxGetCurrent(CUcontext *context) { return GIVE(context, HANDLE(gpu)); }
CUresult cuCtxGetDevice(CUdevice *device) { return GIVE(device, gpu); }
void choose_gpu(int number) { gpu = number; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return GIVE(value, 8);
  return GIVE(value, which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 6 : 99 * 1024);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return GIVE(module, HANDLE(gpu)); }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return GIVE(function, (CUfunction)module);
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) { return GIVE(value, 1024); }

// Reads the arguments of `_scale_add` without indices.
CUresult cuLaunchKernelEx(const CUlaunchConfig *how, CUfunction function, void **given, void **extra) {
  if (function != HANDLE(gpu)) return CUDA_ERROR_INVALID_HANDLE;
  return SAY("%ux%u on %p: %p %p %p %d %g\n", how->gridDimX, how->gridDimY, how->hStream, *(void **)given[0],
             *(void **)given[1], *(void **)given[2], *(int *)given[3], *(float *)given[4]);
}

CUresult cuGetErrorString(CUresult code, const char **text) { return GIVE(text, "invalid handle"); }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  return flags == CU_STREAM_NON_BLOCKING ? GIVE(stream, HANDLE(5)) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamDestroy(CUstream stream) { return SAY("destroy %p\n", stream); }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL ? SAY("capture %p\n", stream) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  return stream == HANDLE(5) ? GIVE(graph, HANDLE(6)) : CUDA_ERROR_INVALID_HANDLE;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  return graph == HANDLE(6) && !flags ? GIVE(executable, HANDLE(7)) : CUDA_ERROR_INVALID_HANDLE;
}
CUresult cuGraphDestroy(CUgraph graph) { return SAY("destroy %p\n", graph); }
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) { return SAY("%p on %p\n", executable, stream); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return SAY("destroy %p\n", executable); }
