/* A stand-in for libcuda: one GPU whose memory is the host's, and whose launches go to a hook. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

int mock_chip = 90, mock_shared = 227 * 1024, mock_modules, mock_loads_left = 1 << 30;
int mock_dynamic_shared, mock_carveout;
CUresult (*mock_launch)(const CUlaunchConfig *, const void *cubin, void **params);
CUresult (*mock_clear)(CUdeviceptr, size_t, CUstream);

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0; }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "the driver's words";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = mock_chip / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = mock_chip % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = mock_shared; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

/* A module, and the function in it, are known by the address of their cubin. */
CUresult cuModuleLoadData(CUmodule *module, const void *cubin) {
  if (mock_loads_left-- <= 0) return CUDA_ERROR_OUT_OF_MEMORY;
  *module = (CUmodule)cubin;
  mock_modules++;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  mock_modules--;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = 1024;
  return attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) mock_dynamic_shared = value;
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) mock_carveout = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **params, void **extra) {
  return mock_launch ? mock_launch(config, f, params) : CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t size, CUstream stream) {
  return value ? CUDA_ERROR_INVALID_VALUE : mock_clear ? mock_clear(start, size, stream) : 0;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
  return size && !posix_memalign((void **)pointer, 256, size) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree(CUdeviceptr pointer) {
  free((void *)pointer);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  memcpy((void *)to, from, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  memcpy(to, (void *)from, size);
  return CUDA_SUCCESS;
}
