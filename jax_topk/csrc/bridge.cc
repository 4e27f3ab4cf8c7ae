// The XLA FFI handlers that jax_topk/_bridge.py registers. They load and launch whatever the
// call's program says, so adding a kernel changes nothing here.
#include "launcher.h"

namespace ffi = xla::ffi;

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxTopkPrepare, jax_topk::Prepare,
                              ffi::Ffi::BindPrepare().RemainingArgs().RemainingRets().Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxTopkExecute, jax_topk::Execute,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<jax_topk::Handle>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop
