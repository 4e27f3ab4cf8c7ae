// The bridge's failures. They are thrown inside it and become XLA errors at its edge.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jax_topk {

template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace jax_topk
