// A C entry point to FlashInfer's cake_sampling. cake.py has FlashInfer write the first header.
#include <cake_binding.h>

#include "tensor.h"

namespace cake = flashinfer::cake_sampling;

struct Plan {
  int cluster, per_thread, streams, threads, items, flags, is_one_launch, draw_flags;
};

// A dependent launch would count its wait as time, so the second launch is an ordinary one.
extern "C" int Sample(const Plan* plan, float* probabilities, int* top_k, float* top_p, int* tokens,
                      float* slab_values, int* slab_indices, int* slab_counts, int rows, int n,
                      int seed) {
  Dense x(probabilities, FloatOf(4), rows, n), ks(top_k, kInt, rows), ps(top_p, FloatOf(4), rows);
  Dense values(slab_values, FloatOf(4), rows, cake::kSlab);
  Dense indices(slab_indices, kInt, rows, cake::kSlab);
  Dense counts(slab_counts, kInt, rows), drawn(tokens, kInt, rows);
  return Finish([&] {
    cake::RadixTopK(x.view(), ks.view(), 0, cake::kTopKPerRow, values.view(), indices.view(),
                    counts.view(), plan->cluster, plan->per_thread, plan->streams, ps.view(), 0,
                    cake::kTopPPerRow, drawn.view(), values.view(), seed, /*offset=*/0,
                    /*emit_renorm=*/0, plan->flags, /*cuda_stream=*/0);
    if (plan->is_one_launch) return;
    cake::SparseTopPSample(values.view(), indices.view(), counts.view(), ps.view(), 0,
                           cake::kTopPPerRow, drawn.view(), values.view(), seed, /*offset=*/0,
                           /*emit_renorm=*/0, plan->threads, plan->items, plan->draw_flags,
                           /*enable_pdl=*/0, /*cuda_stream=*/0);
  });
}
