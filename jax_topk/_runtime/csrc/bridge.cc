// The XLA FFI handlers that bridge.py registers. They load and launch whatever the call's program
// says, so adding a kernel changes nothing here.
#include "launcher.h"

namespace ffi = xla::ffi;

static auto PrepareBinding() {
  return ffi::Ffi::BindPrepare().RemainingArgs().RemainingRets().Attrs();
}

static auto ExecuteBinding() {
  using Stream = ffi::PlatformStream<jax_topk::Handle>;
  return ffi::Ffi::Bind().Ctx<Stream>().RemainingArgs().RemainingRets().Attrs();
}

#define JAX_TOPK_HANDLER(name, ...)                          \
  extern "C" XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { \
    XLA_FFI_DEFINE_HANDLER(handler, __VA_ARGS__);            \
    return jax_topk::CallWithVersionCheck(handler, frame);   \
  }

#pragma GCC visibility push(default)

extern "C" int JaxTopkVersionRefused() { return jax_topk::version_refused; }

JAX_TOPK_HANDLER(JaxTopkPrepareV1, jax_topk::Prepare<1>, PrepareBinding())
JAX_TOPK_HANDLER(JaxTopkExecuteV1, jax_topk::Execute<1>, ExecuteBinding(),
                 {ffi::Traits::kCmdBufferCompatible})

JAX_TOPK_HANDLER(JaxTopkPrepareV2, jax_topk::Prepare<2>, PrepareBinding())
JAX_TOPK_HANDLER(JaxTopkExecuteV2, jax_topk::Execute<2>, ExecuteBinding(),
                 {ffi::Traits::kCmdBufferCompatible})

#pragma GCC visibility pop
