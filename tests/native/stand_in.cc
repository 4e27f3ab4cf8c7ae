// CPU handlers for the bridge's target, so that tests reach the custom call without a GPU.
#include <algorithm>
#include <numeric>

#include "launcher.h"

namespace ffi = xla::ffi;

// Checks the call as the bridge does, then computes a float32 top-k or its gradient, without
// softmax, on whatever share of the rows the partitioner gave it.
static ffi::Error Compute(ffi::RemainingArgs operands, ffi::RemainingRets results,
                          ffi::Dictionary attributes) {
  return jax_topk::Guarded([&] {
    const jax_topk::Program& program = jax_topk::ProgramOf(attributes);
    auto [buffers, rows] = jax_topk::CheckedBuffers(program, operands, results);
    bool forward = operands.size() == 1;
    size_t dense_at = forward ? 0 : 2, values_at = forward ? 1 : 0, indices_at = forward ? 2 : 1;
    int64_t n = program.row_bytes[dense_at] / 4, k = program.row_bytes[values_at] / 4;
    for (int64_t row = 0; row < rows; ++row) {
      float* dense = static_cast<float*>(buffers[dense_at]) + row * n;
      float* values = static_cast<float*>(buffers[values_at]) + row * k;
      int32_t* indices = static_cast<int32_t*>(buffers[indices_at]) + row * k;
      if (forward) {
        std::vector<int32_t> order(n);
        std::iota(order.begin(), order.end(), 0);
        std::stable_sort(order.begin(), order.end(),
                         [&](int a, int b) { return dense[a] > dense[b]; });
        for (int64_t i = 0; i < k; ++i) values[i] = dense[indices[i] = order[i]];
      } else {
        std::fill_n(dense, n, 0.0f);
        for (int64_t i = 0; i < k; ++i) dense[indices[i]] = values[i];
      }
    }
  });
}

// The bridge itself, on the default stream of whichever driver the process finds.
static ffi::Error Launch(ffi::RemainingArgs operands, ffi::RemainingRets results,
                         ffi::Dictionary attributes) {
  return jax_topk::Execute(nullptr, operands, results, attributes);
}

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(compute, Compute,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(launch, Launch,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
#pragma GCC visibility pop
