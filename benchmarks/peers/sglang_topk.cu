// SGLang's top-k, in its exact mode. It is compiled once for each dtype.
#include <deepseek_v4/topk_v2.cuh>

#include "tensor.h"

using namespace sglang;
using Kernel = TopKKernel<false>;

extern "C" int Prefill(void* x, int* indices, int* lengths, int* zeros, int rows, int n, int k) {
  Dense scores(x, FloatOf(sizeof(score_t)), rows, n), winners(indices, kInt, rows, k);
  Dense sizes(lengths, kInt, rows), offsets(zeros, kInt, rows);
  return Finish([&] {
    Kernel::transform_ragged(scores.view(), sizes.view(), {}, offsets.view(), winners.view());
  });
}

#ifndef SGL_TOPK_SCORE_BF16
// All of a model's layers share one plan, so the benchmark does not time it.
extern "C" int PlanDecode(int* lengths, int* plan, int rows) {
  Dense sizes(lengths, kInt, rows), items(plan, kInt, rows + 1, 2);
  return Finish([&] { Kernel::plan(sizes.view(), items.view(), -1); });
}

extern "C" int Decode(float* x, int* indices, int* lengths, PlanItem* plan, int rows, int n,
                      int k) {
  TopKPagedParams call{.scores = x, .seq_lens = lengths, .page_indices = indices, .metadata = plan};
  call.score_stride = n;
  call.out_stride = call.out_cols = call.topk = k;
  call.batch_size = rows;
  call.static_cluster_floor = Kernel::get_static_cluster_floor(rows);
  return Finish([&] { Kernel::launch<TopKMode::INDICES>(call, n, {kDLCUDA, 0}); });
}
#endif
