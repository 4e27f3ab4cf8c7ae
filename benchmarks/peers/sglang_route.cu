// SGLang's router with a warp for each token, as DeepSeek-V3 and Kimi K2 use it.
#include <moe/route_warp.cuh>

#include "tensor.h"

using namespace sglang;
using namespace sglang::moe::route_warp;

template <typename Logit, int kExperts, int kGroups, int kKept>
int Run(void* logits, void* bias, void* weights, void* experts, int tokens) {
  constexpr int k = 8;
  using Router = RouteWarpKernel<kExperts, k, kGroups, kKept, Scoring::SIGMOID, Logit, float, true,
                                 false, false, false>;
  Dense in(logits, FloatOf(sizeof(Logit)), tokens, kExperts), shift(bias, FloatOf(4), kExperts);
  Dense out(weights, FloatOf(4), tokens, k), chosen(experts, kInt, tokens, k);
  return Finish([&] {
    Router::run(in.view(), shift.view(), out.view(), chosen.view(), {}, {}, 0, 2.5f, 0.f, true,
                true, 1.f, {}, {}, {}, 0, {});
  });
}

extern "C" int Route(void* logits, void* bias, void* weights, void* experts, int tokens, int n,
                     int element_bytes) {
  auto grouped = element_bytes == 4 ? Run<float, 256, 8, 4> : Run<bf16_t, 256, 8, 4>;
  auto ungrouped = element_bytes == 4 ? Run<float, 384, 1, 1> : Run<bf16_t, 384, 1, 1>;
  return (n == 256 ? grouped : ungrouped)(logits, bias, weights, experts, tokens);
}
