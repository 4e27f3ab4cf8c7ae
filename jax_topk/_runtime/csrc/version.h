// Keeps a jaxlib that refuses our FFI version from failing as a whole.
//
// JAX registers handlers as each back end starts, and one refusal aborts that start. So when XLA
// asks a handler for its version, the handler first tries that version on a probe. If XLA refuses
// the probe, the handler names XLA's own version instead, and from then on runs nothing.
#pragma once

#include <atomic>

#include "xla/ffi/api/ffi.h"

namespace jax_topk {

inline std::atomic<bool> version_refused = false;

inline bool Accepts(const XLA_FFI_Api* api) {
  XLA_FFI_DEFINE_HANDLER(probe, xla::ffi::Error::Success, xla::ffi::Ffi::Bind());
  return !xla::ffi::Ffi::RegisterStaticHandler(api, "jax_topk_probe", "Host", probe);
}

inline XLA_FFI_Error* CallWithVersionCheck(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  XLA_FFI_Error* error = handler(frame);
  auto* extension = frame->extension_start;
  if (!error && frame->api && extension && extension->type == XLA_FFI_Extension_Metadata) {
    static const bool accepted = Accepts(frame->api);
    auto* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    if (!accepted) metadata->api_version = frame->api->api_version;
    version_refused = !accepted;
  }
  return error;
}

}  // namespace jax_topk
