/* Runs an exported GroupNorm + SiLU at three image sizes. model.py says how to build it. */
#include <stdio.h>
#include <stdlib.h>

#include "nc_gn.h"

enum { BATCH = 2, CHANNELS = 320 };

/* The launcher passes the driver's errors on, so one check serves both. */
#define CHECK(call) check((int)(call), #call)

static void check(int result, const char *call) {
  if (result == NC_GN_OK) return;
  fprintf(stderr, "%s: %s\n", call, nc_gn_error_string(result));
  exit(1);
}

static CUdeviceptr upload(const void *data, size_t bytes) {
  CUdeviceptr pointer;
  CHECK(cuMemAlloc(&pointer, bytes));
  CHECK(cuMemcpyHtoD(pointer, data, bytes));
  return pointer;
}

static uint32_t crc32(const unsigned char *data, size_t bytes) {
  uint32_t crc = ~0u;
  for (size_t i = 0; i < bytes; i++) {
    crc ^= data[i];
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0xEDB88320u & -(crc & 1));
  }
  return ~crc;
}

static void run(const nc_gn_module *module, CUdeviceptr weight, CUdeviceptr bias, int h, int w) {
  const size_t count = (size_t)BATCH * h * w * CHANNELS, bytes = count * sizeof(uint16_t);
  uint16_t *pixels = malloc(bytes); /* float16, channels innermost */
  CHECK(pixels ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY);
  for (uint32_t i = 0; i < count; i++) {
    const uint32_t mixed = i * 2654435761u >> 16;
    pixels[i] = (uint16_t)((mixed & 0x8000) | (0x3400 + (mixed & 0xFFF)));
  }

  nc_gn_args args = {.n_batch = BATCH, .n_h = h, .n_w = w, .in_weight = weight, .in_bias = bias};
  args.in_x = upload(pixels, bytes);
  CHECK(cuMemAlloc(&args.out_0, bytes));
  CHECK(nc_gn_scratch_bytes(module, &args, &args.scratch_bytes));
  if (args.scratch_bytes) CHECK(cuMemAlloc(&args.scratch, args.scratch_bytes));

  CHECK(nc_gn_launch(module, &args, NULL)); /* on the default stream, which the copy waits for */
  CHECK(cuMemcpyDtoH(pixels, args.out_0, bytes));
  printf("%d x %d: CRC-32 %08x\n", h, w, (unsigned)crc32((unsigned char *)pixels, bytes));

  if (args.scratch) CHECK(cuMemFree(args.scratch));
  CHECK(cuMemFree(args.out_0));
  CHECK(cuMemFree(args.in_x));
  free(pixels);
}

int main(void) {
  CUdevice device;
  CUcontext context;
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, 0));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));

  float weights[CHANNELS], biases[CHANNELS];
  for (int c = 0; c < CHANNELS; c++) {
    weights[c] = c / 256.0f + 0.5f;
    biases[c] = c / 256.0f - 0.5f;
  }
  const CUdeviceptr weight = upload(weights, sizeof weights), bias = upload(biases, sizeof biases);

  nc_gn_module *module;
  CHECK(nc_gn_load(&module));
  run(module, weight, bias, 32, 32);
  run(module, weight, bias, 64, 64);
  run(module, weight, bias, 96, 72);
  nc_gn_unload(module);
  return 0;
}
