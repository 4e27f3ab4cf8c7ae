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

#pragma GCC visibility push(default)

// Never called. Registering it shows whether XLA still accepts the headers' FFI version.
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxTopkProbe, ffi::Error::Success, ffi::Ffi::Bind());

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxTopkPrepareV1, jax_topk::Prepare<1>, PrepareBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxTopkExecuteV1, jax_topk::Execute<1>, ExecuteBinding(),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxTopkPrepareV2, jax_topk::Prepare<2>, PrepareBinding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxTopkExecuteV2, jax_topk::Execute<2>, ExecuteBinding(),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop
