// What the peers' C entry points share.
#pragma once

#include <cuda_runtime.h>

#include <exception>

// Runs a launch and waits. The result is 0, a CUDA error, or -1 if the peer refused the call.
template <typename Launch>
int Finish(Launch launch) try {
  launch();
  int status = cudaGetLastError();
  return status ? status : cudaDeviceSynchronize();
} catch (const std::exception&) {
  return -1;
}
