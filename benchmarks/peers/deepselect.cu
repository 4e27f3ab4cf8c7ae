// DeepSelect from SGLang's wheel, for indices alone, in each configuration that SGLang tuned.
#include <cuda_bf16.h>

#include <cuda_kernels/v3/topk_select.cuh>
#include <cuda_kernels/v3_cluster/topk_select.cuh>
#include <cuda_kernels/v3_fp32/topk_select.cuh>

#include "entry.h"

template <typename T, int kMostK, int kThreads, int kResident, int kRound, int kBuffer, int kDepth,
          int kCluster = 1>
using Config = TopkSelectConfig<T, int32_t, false, false, false, kMostK, kThreads, kResident,
                                kRound, kBuffer, kDepth, 512, kCluster, false>;

template <int... kSettings>
void Half(TopkSelectArgs call) {
  topk_select_bf16_normal::run_topk_select_kernel<Config<nv_bfloat16, kSettings...>>(call);
}

template <int kCluster>
void HalfInClusters(TopkSelectArgs call) {
  using Clustered = Config<nv_bfloat16, 1024, 512, 1, 8192, 4096, 5, kCluster>;
  topk_select_bf16_cluster::run_topk_select_kernel<Clustered>(call);
}

template <int... kSettings>
void Single(TopkSelectArgs call) {
  topk_select_fp32::run_topk_select_kernel<Config<float, kSettings...>>(call);
}

// unsorted.py lists the dtype and the largest k of each.
constexpr void (*kVariants[])(TopkSelectArgs) = {Half<512, 512, 1, 8192, 4096, 5>,
                                                 Half<512, 256, 2, 4096, 4096, 4>,
                                                 Half<512, 256, 3, 4096, 2048, 2>,
                                                 Half<4096, 512, 1, 8192, 4096, 3>,
                                                 HalfInClusters<2>,
                                                 HalfInClusters<8>,
                                                 HalfInClusters<16>,
                                                 Single<512, 512, 1, 8192, 4096, 3>,
                                                 Single<4096, 256, 1, 4096, 4096, 3>};

// `indices` has a pitch that is a multiple of 16.
extern "C" int Select(int variant, void* x, int* indices, uint32_t pitch, uint32_t rows, uint32_t n,
                      uint32_t k) {
  constexpr uint64_t kSharedBytes = 227 * 1024;
  TopkSelectArgs call{rows,    n,       k,         x,     nullptr,     indices, nullptr,
                      nullptr, nullptr, n,         0,     pitch,       false,   false,
                      false,   -1,      -INFINITY, false, kSharedBytes};
  return Finish([&] { kVariants[variant](call); });
}
