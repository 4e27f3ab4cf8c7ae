// DeepSelect from SGLang's wheel, for indices alone, in each configuration that SGLang tuned.
#include <cuda_bf16.h>

#include <cuda_kernels/v3/topk_select.cuh>
#include <cuda_kernels/v3_cluster/topk_select.cuh>
#include <cuda_kernels/v3_fp32/topk_select.cuh>
#include <functional>

#include "entry.h"

template <typename T, int kLargestK, int kThreads, int kResident, int kRound, int kBuffer,
          int kDepth, int kCluster = 1>
using Tuned = TopkSelectConfig<T, int32_t, false, false, false, kLargestK, kThreads, kResident,
                               kRound, kBuffer, kDepth, 512, kCluster, false>;

using Half = nv_bfloat16;
template <int kCluster>
using Clustered = Tuned<Half, 1024, 512, 1, 8192, 4096, 5, kCluster>;
namespace half_rows = topk_select_bf16_normal;
namespace clusters = topk_select_bf16_cluster;
namespace float_rows = topk_select_fp32;

// unsorted.py lists the dtype and the largest k of each.
const std::function<void(TopkSelectArgs&)> kVariants[] = {
    half_rows::run_topk_select_kernel<Tuned<Half, 512, 512, 1, 8192, 4096, 5>>,
    half_rows::run_topk_select_kernel<Tuned<Half, 512, 256, 2, 4096, 4096, 4>>,
    half_rows::run_topk_select_kernel<Tuned<Half, 512, 256, 3, 4096, 2048, 2>>,
    half_rows::run_topk_select_kernel<Tuned<Half, 4096, 512, 1, 8192, 4096, 3>>,
    clusters::run_topk_select_kernel<Clustered<2>>,
    clusters::run_topk_select_kernel<Clustered<8>>,
    clusters::run_topk_select_kernel<Clustered<16>>,
    float_rows::run_topk_select_kernel<Tuned<float, 512, 512, 1, 8192, 4096, 3>>,
    float_rows::run_topk_select_kernel<Tuned<float, 4096, 256, 1, 4096, 4096, 3>>};

// `indices` has a pitch that is a multiple of 16.
extern "C" int Select(int variant, void* x, int* indices, uint32_t pitch, uint32_t rows, uint32_t n,
                      uint32_t k) {
  constexpr uint64_t kSharedBytes = 227 * 1024;
  TopkSelectArgs call{rows,    n,       k,         x,     nullptr,     indices, nullptr,
                      nullptr, nullptr, n,         0,     pitch,       false,   false,
                      false,   -1,      -INFINITY, false, kSharedBytes};
  return Finish([&] { kVariants[variant](call); });
}
