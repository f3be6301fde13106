// A libcuda.so.1 that forwards every call to driver.py, in the Python process that loaded it.
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// From Python's stable ABI, so that building needs no Python headers.
int PyGILState_Ensure(void);
void PyGILState_Release(int);
void *PyImport_ImportModule(const char *);
void *PyObject_CallMethod(void *, const char *, const char *, ...);
long PyLong_AsLong(void *);
void Py_DecRef(void *);
void PyErr_Print(void);

static CUresult forward(const char *name, const uint64_t *args, uint64_t count) {
  int state = PyGILState_Ensure();
  void *module = PyImport_ImportModule("tests.runtime.standin.driver");
  void *result = module ? PyObject_CallMethod(module, "dispatch", "sKK", name, args, count) : NULL;
  if (!result) {
    PyErr_Print();
    abort();
  }
  CUresult status = PyLong_AsLong(result);
  Py_DecRef(result);
  Py_DecRef(module);
  PyGILState_Release(state);
  return status;
}

#define NODE CUgraphNode *a, CUgraph b, const CUgraphNode *c, size_t d
// Each definition must agree with cuda.h's prototype, which also gives it its versioned symbol.
#define CALLS(X)                                                                                   \
  X(cuInit, (unsigned a), a)                                                                       \
  X(cuDriverGetVersion, (int *a), a)                                                               \
  X(cuGetErrorString, (CUresult a, const char **b), a, b)                                          \
  X(cuDeviceGetCount, (int *a), a)                                                                 \
  X(cuDeviceGet, (CUdevice * a, int b), a, b)                                                      \
  X(cuDeviceGetName, (char *a, int b, CUdevice c), a, b, c)                                        \
  X(cuDeviceGetAttribute, (int *a, CUdevice_attribute b, CUdevice c), a, b, c)                     \
  X(cuDevicePrimaryCtxRetain, (CUcontext * a, CUdevice b), a, b)                                   \
  X(cuCtxGetCurrent, (CUcontext * a), a)                                                           \
  X(cuCtxGetDevice, (CUdevice * a), a)                                                             \
  X(cuCtxPushCurrent, (CUcontext a), a)                                                            \
  X(cuCtxPopCurrent, (CUcontext * a), a)                                                           \
  X(cuCtxSynchronize, (void), 0)                                                                   \
  X(cuStreamCreate, (CUstream * a, unsigned b), a, b)                                              \
  X(cuStreamSynchronize, (CUstream a), a)                                                          \
  X(cuEventCreate, (CUevent * a, unsigned b), a, b)                                                \
  X(cuEventRecord, (CUevent a, CUstream b), a, b)                                                  \
  X(cuEventElapsedTime, (float *a, CUevent b, CUevent c), a, b, c)                                 \
  X(cuEventDestroy, (CUevent a), a)                                                                \
  X(cuMemAlloc, (CUdeviceptr * a, size_t b), a, b)                                                 \
  X(cuMemFree, (CUdeviceptr a), a)                                                                 \
  X(cuMemcpyHtoD, (CUdeviceptr a, const void *b, size_t c), a, b, c)                               \
  X(cuMemcpyDtoH, (void *a, CUdeviceptr b, size_t c), a, b, c)                                     \
  X(cuMemcpyDtoDAsync, (CUdeviceptr a, CUdeviceptr b, size_t c, CUstream d), a, b, c, d)           \
  X(cuMemsetD8Async, (CUdeviceptr a, unsigned char b, size_t c, CUstream d), a, b, c, d)           \
  X(cuArray3DCreate, (CUarray * a, const CUDA_ARRAY3D_DESCRIPTOR *b), a, b)                        \
  X(cuArrayDestroy, (CUarray a), a)                                                                \
  X(cuMemcpy3DAsync, (const CUDA_MEMCPY3D *a, CUstream b), a, b)                                   \
  X(cuSurfObjectCreate, (CUsurfObject * a, const CUDA_RESOURCE_DESC *b), a, b)                     \
  X(cuSurfObjectDestroy, (CUsurfObject a), a)                                                      \
  X(cuTexObjectCreate,                                                                             \
    (CUtexObject * a, const CUDA_RESOURCE_DESC *b, const CUDA_TEXTURE_DESC *c,                     \
     const CUDA_RESOURCE_VIEW_DESC *d), a, b, c, d)                                                \
  X(cuTexObjectDestroy, (CUtexObject a), a)                                                        \
  X(cuModuleLoadData, (CUmodule * a, const void *b), a, b)                                         \
  X(cuModuleGetFunction, (CUfunction * a, CUmodule b, const char *c), a, b, c)                     \
  X(cuFuncSetAttribute, (CUfunction a, CUfunction_attribute b, int c), a, b, c)                    \
  X(cuLaunchKernelEx, (const CUlaunchConfig *a, CUfunction b, void **c, void **d), a, b, c, d)     \
  X(cuStreamDestroy, (CUstream a), a)                                                              \
  X(cuEventQuery, (CUevent a), a)                                                                  \
  X(cuEventSynchronize, (CUevent a), a)                                                            \
  X(cuMemPoolCreate, (CUmemoryPool * a, const CUmemPoolProps *b), a, b)                            \
  X(cuMemPoolDestroy, (CUmemoryPool a), a)                                                         \
  X(cuMemPoolGetAttribute, (CUmemoryPool a, CUmemPool_attribute b, void *c), a, b, c)              \
  X(cuMemPoolSetAttribute, (CUmemoryPool a, CUmemPool_attribute b, void *c), a, b, c)              \
  X(cuMemPoolTrimTo, (CUmemoryPool a, size_t b), a, b)                                             \
  X(cuMemAllocFromPoolAsync, (CUdeviceptr * a, size_t b, CUmemoryPool c, CUstream d), a, b, c, d)  \
  X(cuMemFreeAsync, (CUdeviceptr a, CUstream b), a, b)                                             \
  X(cuGraphCreate, (CUgraph * a, unsigned b), a, b)                                                \
  X(cuGraphDestroy, (CUgraph a), a)                                                                \
  X(cuGraphAddEmptyNode, (NODE), a, b, c, d)                                                       \
  X(cuGraphAddChildGraphNode, (NODE, CUgraph e), a, b, c, d, e)                                    \
  X(cuGraphAddHostNode, (NODE, const CUDA_HOST_NODE_PARAMS *e), a, b, c, d, e)                     \
  X(cuGraphAddMemcpyNode, (NODE, const CUDA_MEMCPY3D *e, CUcontext f), a, b, c, d, e, f)           \
  X(cuGraphAddMemsetNode, (NODE, const CUDA_MEMSET_NODE_PARAMS *e, CUcontext f), a, b, c, d, e, f) \
  X(cuStreamBeginCaptureToGraph,                                                                   \
    (CUstream a, CUgraph b, const CUgraphNode *c, const CUgraphEdgeData *d, size_t e,              \
     CUstreamCaptureMode f), a, b, c, d, e, f)                                                     \
  X(cuStreamGetCaptureInfo,                                                                        \
    (CUstream a, CUstreamCaptureStatus * b, cuuint64_t * c, CUgraph * d, const CUgraphNode **e,    \
     const CUgraphEdgeData **f, size_t *g), a, b, c, d, e, f, g)                                   \
  X(cuStreamBeginCapture, (CUstream a, CUstreamCaptureMode b), a, b)                               \
  X(cuStreamIsCapturing, (CUstream a, CUstreamCaptureStatus * b), a, b)                            \
  X(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode * a), a)                               \
  X(cuStreamWaitEvent, (CUstream a, CUevent b, unsigned c), a, b, c)                               \
  X(cuStreamEndCapture, (CUstream a, CUgraph * b), a, b)                                           \
  X(cuGraphInstantiateWithParams,                                                                  \
    (CUgraphExec * a, CUgraph b, CUDA_GRAPH_INSTANTIATE_PARAMS * c), a, b, c)                      \
  X(cuGraphExecUpdate, (CUgraphExec a, CUgraph b, CUgraphExecUpdateResultInfo * c), a, b, c)       \
  X(cuGraphUpload, (CUgraphExec a, CUstream b), a, b)                                              \
  X(cuGraphLaunch, (CUgraphExec a, CUstream b), a, b)                                              \
  X(cuGraphExecDestroy, (CUgraphExec a), a)                                                        \
  X(cuTensorMapEncodeTiled,                                                                        \
    (CUtensorMap * a, CUtensorMapDataType b, cuuint32_t c, void *d, const cuuint64_t *e,           \
     const cuuint64_t *f, const cuuint32_t *g, const cuuint32_t *h, CUtensorMapInterleave i,       \
     CUtensorMapSwizzle j, CUtensorMapL2promotion k, CUtensorMapFloatOOBfill l),                   \
    a, b, c, d, e, f, g, h, i, j, k, l)                                                            \
  X(cuTensorMapEncodeIm2col,                                                                       \
    (CUtensorMap * a, CUtensorMapDataType b, cuuint32_t c, void *d, const cuuint64_t *e,           \
     const cuuint64_t *f, const int *g, const int *h, cuuint32_t i, cuuint32_t j,                  \
     const cuuint32_t *k, CUtensorMapInterleave l, CUtensorMapSwizzle m,                           \
     CUtensorMapL2promotion n, CUtensorMapFloatOOBfill o),                                         \
    a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)

#pragma GCC diagnostic ignored "-Wint-conversion"
#define DEFINE(name, parameters, ...)                                                              \
  CUresult name parameters {                                                                       \
    const uint64_t args[] = {__VA_ARGS__};                                                         \
    return forward(#name, args, sizeof args / sizeof *args);                                       \
  }
CALLS(DEFINE)

// driver.py spells out these layouts.
_Static_assert(sizeof(CUlaunchConfig) == 56 && sizeof(CUlaunchAttribute) == 72, "launch structs");
_Static_assert(sizeof(CUDA_MEMCPY3D) == 200 && sizeof(CUDA_MEMSET_NODE_PARAMS) == 40, "nodes");
_Static_assert(sizeof(CUmemPoolProps) == 88, "pool properties");

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *found) {
  *function = NULL;
#define FIND(name, ...) if (!strcmp(symbol, #name)) *function = name;
  CALLS(FIND)
  if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
