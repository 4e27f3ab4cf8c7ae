// The real bridge as CPU handlers, with the fake driver in place of libcuda.
#include <dlfcn.h>

static void* OpenFakeDriver(const char* real_name, int flags);
#define dlopen OpenFakeDriver
#include "launcher.h"
#undef dlopen

#include "fake_driver.h"

namespace ffi = xla::ffi;

static void* OpenFakeDriver(const char*, int flags) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(OpenFakeDriver), &self);
  return dlopen(emulator::Status("dlopen") ? "libabsent.so" : self.dli_fname, flags);
}

template <int kFormat>
static ffi::Error Execute(ffi::RemainingArgs operands, ffi::RemainingRets results,
                          ffi::Dictionary attributes) {
  ffi::Error error = jax_topk::Guarded([&] {
    const jax_topk::Program& program = jax_topk::ProgramOf(kFormat, attributes);
    emulator::global_spans = jax_topk::CheckedBuffers(program, operands, results).spans;
    emulator::first_result = operands.size();
    for (size_t i = operands.size(); i < emulator::global_spans.size(); ++i) {
      std::memset(emulator::global_spans[i].start, 0xA5, emulator::global_spans[i].bytes);
    }
    const jax_topk::Variant& variant =
        jax_topk::VariantForDevice(program, program.variants[0].images[0].name);
    for (const jax_topk::Plan& plan : variant.plans) {
      for (const jax_topk::Launch& launch : plan.launches) {
        emulator::argument_counts[variant.images[launch.image].name] = launch.arguments.size();
      }
    }
  });
  return error.failure() ? error
                         : jax_topk::Execute<kFormat>(nullptr, operands, results, attributes);
}

static auto Binding() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(ExecuteV1, Execute<1>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(ExecuteV2, Execute<2>, Binding());
#pragma GCC visibility pop
