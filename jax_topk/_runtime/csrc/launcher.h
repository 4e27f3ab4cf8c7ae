// Picks a program's plan for this GPU and this many rows, and enqueues its launches.
#pragma once

#include "buffers.h"
#include "loader.h"
#include "version.h"

namespace jax_topk {

constexpr int64_t kMostBlocks = INT32_MAX;  // The driver's limit on a grid's x dimension.

inline const Plan& PlanFor(const Loaded& loaded, int64_t rows) {
  for (const Plan* plan : loaded.plans) {
    if (rows <= plan->most_rows) return *plan;
  }
  Fail("this GPU, or this part of one, is too small for the program's clusters", kRemedy);
}

inline void Enqueue(const Loaded& loaded, const Launch& launch, const Buffers& buffers,
                    Handle stream) {
  const std::string& name = loaded.variant->images[launch.image].name;
  int64_t bands = (buffers.rows + launch.rows_per_block - 1) / launch.rows_per_block;
  if (bands > kMostBlocks / launch.blocks_per_row) {
    Fail(buffers.rows, " rows need more blocks of kernel ", name,
         " than a grid holds. Split the batch.");
  }
  // Every slot is 64 bits wide. The host is little-endian, so a 32-bit parameter reads it too.
  int64_t slots[kMostArguments];
  void* parameters[kMostArguments];
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    auto [kind, value] = launch.arguments[i];
    if (kind == Argument::kBuffer) value = buffers.spans[value].address();
    slots[i] = kind == Argument::kRows ? buffers.rows : value;
    parameters[i] = &slots[i];
  }
  LaunchAttribute attributes[2];
  unsigned count = 0;
  if (launch.cluster > 1) {
    attributes[count++] = {LaunchAttribute::kClusterShape, {unsigned(launch.cluster), 1, 1}};
  }
  if (launch.dependent) attributes[count++] = {LaunchAttribute::kMayStartEarly, {1}};
  LaunchConfig config{{unsigned(bands * launch.blocks_per_row), 1, 1},
                      {unsigned(launch.threads), 1, 1},
                      unsigned(launch.shared_bytes),
                      stream,
                      attributes,
                      count};
  Driver::Get().launch(name, &config, loaded.functions[launch.image], parameters, nullptr);
}

template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_topk: ") + error.what());
  }
}

inline const Program& ProgramOf(int format, ffi::Dictionary attributes) {
  if (version_refused) Fail("this jaxlib refuses the bridge's FFI version. Upgrade jax_topk.");
  auto data = attributes.get<std::string_view>("program");
  if (attributes.size() != 1 || !data.has_value()) {
    Fail("the call must have one attribute, the bytes `program`", kRemedy);
  }
  return Decoded(format, *data);
}

// Loading a module can wait for the whole device. During execution that could deadlock with
// another device's collective, and XLA may be capturing a graph, so it happens here.
template <int kFormat>
ffi::Error Prepare(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
  return Guarded([&] { Load(ProgramOf(kFormat, attributes)); });
}

// Only enqueues kernels: it allocates nothing on the device and waits for nothing.
template <int kFormat>
ffi::Error Execute(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Guarded([&] {
    const Program& program = ProgramOf(kFormat, attributes);
    Buffers buffers = CheckedBuffers(program, operands, results);
    if (buffers.rows == 0) return;
    const Loaded& loaded = Load(program);
    for (const Launch& launch : PlanFor(loaded, buffers.rows).launches) {
      Enqueue(loaded, launch, buffers, stream);
    }
  });
}

}  // namespace jax_topk
