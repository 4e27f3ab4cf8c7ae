// CUB's batched top-k, from the CCCL in FlashInfer's wheel, with every guarantee waived.
#define CUB_DISABLE_TOPK_UNSUPPORTED_ARCH_ASSERT
#include <cuda/__execution/determinism.h>
#include <cuda/__execution/output_ordering.h>
#include <cuda/__execution/require.h>
#include <cuda/__execution/tie_break.h>
#include <cuda_bf16.h>

#include <cub/device/device_batched_topk.cuh>
#include <cuda/argument>
#include <cuda/iterator>
#include <stdexcept>

#include "entry.h"

template <typename T>
auto RowsOf(T* first, int64_t pitch) {
  return cuda::make_strided_iterator(cuda::make_counting_iterator(first), pitch);
}

static auto Size(int64_t value) {
  return cuda::args::immediate{value, cuda::args::bounds<int64_t{1}, int64_t{1} << 21>()};
}

template <typename T>
void Run(void* x, int* indices, void* values, void* scratch, size_t bytes, int rows, int n, int k) {
  namespace wish = cuda::execution;
  auto waived = wish::require(wish::determinism::not_guaranteed, wish::tie_break::unspecified,
                              wish::output_ordering::unsorted);
  auto columns = cuda::make_constant_iterator(cuda::make_counting_iterator(0));
  if (cub::DeviceBatchedTopK::MaxPairs(
          scratch, bytes, RowsOf(static_cast<const T*>(x), n), RowsOf(static_cast<T*>(values), k),
          columns, RowsOf(indices, k), Size(n), Size(k), cuda::args::immediate{int64_t{rows}},
          cuda::std::execution::env{waived, cuda::stream_ref{cudaStream_t{}}})) {
    throw std::runtime_error("refused");
  }
}

extern "C" int Select(void* x, int* indices, void* values, void* scratch, int scratch_bytes,
                      int rows, int n, int k, int element_bytes) {
  auto run = element_bytes == 4 ? Run<float> : Run<nv_bfloat16>;
  return Finish([&] { run(x, indices, values, scratch, scratch_bytes, rows, n, k); });
}
