// SGLang's top-k of bfloat16 rows that fit in registers. Each row is page 0, so indices stay as is.
#include <deepseek_v4/topk_bf16_small.cuh>

#include "tensor.h"

extern "C" int Select(void* x, int* indices, int* lengths, int* zeros, int rows, int n, int k) {
  constexpr int kPageSize = 16384;
  Dense scores(x, FloatOf(2), rows, n), winners(indices, kInt, rows, k);
  Dense sizes(lengths, kInt, rows), pages(zeros, kInt, rows, 1);
  return Finish([&] {
    sglang::TopKBF16Kernel<false>::transform(scores.view(), sizes.view(), pages.view(),
                                             winners.view(), kPageSize);
  });
}
