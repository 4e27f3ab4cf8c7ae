// A C entry point to the top-k in FlashInfer's headers.
#include <flashinfer/math.cuh>
// math.cuh must come first.
#include <flashinfer/topk.cuh>

namespace sampling = flashinfer::sampling;

template <typename T>
int Run(void* x, void* values, void* indices, void* state, int rows, int n, int k, bool sorted) {
  auto ties = sorted ? sampling::TopKTieBreak::Small : sampling::TopKTieBreak::None;
  return sampling::TopKDispatch<T, int32_t>(
      static_cast<T*>(x), static_cast<int32_t*>(indices), static_cast<T*>(values), rows, k, n,
      static_cast<sampling::RadixRowState*>(state), sorted, sorted, ties);
}

extern "C" int TopK(void* x, void* values, void* indices, void* state, int rows, int n, int k,
                    int sorted, int element_bytes) {
  auto run = element_bytes == 4 ? Run<float> : Run<nv_bfloat16>;
  int status = run(x, values, indices, state, rows, n, k, sorted);
  return status ? status : cudaDeviceSynchronize();
}
