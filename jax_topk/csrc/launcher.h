// Checks a call's buffers against its program, and enqueues the launches.
#pragma once

#include "loader.h"
#include "xla/ffi/api/ffi.h"

namespace jax_topk {

namespace ffi = xla::ffi;

constexpr uintptr_t kAlignment = 16;        // The kernels' widest access.
constexpr int64_t kMostBlocks = INT32_MAX;  // The driver's limit on a grid's x dimension.

struct Buffers {
  std::vector<void*> addresses;
  int64_t rows = 0;  // This device's share, which lowering could not know.
};

inline Buffers CheckedBuffers(const Program& program, ffi::RemainingArgs operands,
                              ffi::RemainingRets results) {
  size_t count = operands.size() + results.size();
  if (count != program.row_bytes.size()) {
    Fail("the call has ", count, " buffers, but its program takes ", program.row_bytes.size(),
         kRemedy);
  }
  Buffers checked;
  for (size_t i = 0; i < count; ++i) {
    ffi::AnyBuffer buffer = i < operands.size()
                                ? operands.get<ffi::AnyBuffer>(i).value()
                                : *results.get<ffi::AnyBuffer>(i - operands.size()).value();
    auto shape = buffer.dimensions();
    int64_t rows = 1;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= shape[axis];
    int64_t row_bytes = shape.size() ? shape.back() * ffi::ByteWidth(buffer.element_type()) : 0;
    if (i == 0) checked.rows = rows;
    if (rows != checked.rows || row_bytes != program.row_bytes[i]) {
      Fail("buffer ", i, " has ", rows, " rows of ", row_bytes, " bytes, but the program takes ",
           checked.rows, " rows of ", program.row_bytes[i], kRemedy);
    }
    if (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % kAlignment) {
      Fail("buffer ", i, " is not aligned to ", kAlignment, " bytes. Pass a copy of the array.");
    }
    checked.addresses.push_back(buffer.untyped_data());
  }
  return checked;
}

inline void Enqueue(const Launch& launch, const Buffers& buffers, Handle stream) {
  int64_t bands = (buffers.rows + launch.rows_per_block - 1) / launch.rows_per_block;
  if (bands > kMostBlocks / launch.blocks_per_row) {
    Fail(buffers.rows, " rows need more blocks of kernel ", launch.name,
         " than a grid holds. Split the batch.");
  }
  // Every slot is 64 bits wide. The host is little-endian, so a 32-bit parameter reads it too.
  std::vector<int64_t> slots;
  for (auto [kind, value] : launch.arguments) {
    slots.push_back(kind == Argument::kBuffer ? reinterpret_cast<int64_t>(buffers.addresses[value])
                    : kind == Argument::kRows ? buffers.rows
                                              : value);
  }
  std::vector<void*> parameters;
  for (int64_t& slot : slots) parameters.push_back(&slot);
  Driver::Get().launch(launch.name, Function(launch), bands * launch.blocks_per_row, 1, 1,
                       launch.threads, 1, 1, launch.shared_bytes, stream, parameters.data(),
                       nullptr);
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

inline const Program& ProgramOf(ffi::Dictionary attributes) {
  auto data = attributes.get<std::string_view>("program");
  if (attributes.size() != 1 || !data.has_value()) {
    Fail("the call must have one attribute, the bytes `program`", kRemedy);
  }
  return Decoded(*data);
}

// Loading a module can wait for the whole device. During execution that could deadlock with
// another device's collective, and XLA may be capturing a graph, so it happens here.
inline ffi::Error Prepare(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
  return Guarded([&] {
    for (const Launch& launch : ProgramOf(attributes).launches) Function(launch);
  });
}

// Only enqueues kernels: it allocates nothing on the device and waits for nothing.
inline ffi::Error Execute(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                          ffi::Dictionary attributes) {
  return Guarded([&] {
    const Program& program = ProgramOf(attributes);
    Buffers buffers = CheckedBuffers(program, operands, results);
    if (buffers.rows == 0) return;
    for (const Launch& launch : program.launches) Enqueue(launch, buffers, stream);
  });
}

}  // namespace jax_topk
