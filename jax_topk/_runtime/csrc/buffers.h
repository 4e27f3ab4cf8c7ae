// Checks a call's buffers against its program.
#pragma once

#include "error.h"
#include "program.h"
#include "xla/ffi/api/ffi.h"

namespace jax_topk {

namespace ffi = xla::ffi;

constexpr uintptr_t kAlignment = 16;  // The kernels' widest access.

// XLA can pass views into larger arrays. Programs of the first format have no barriers against it.
constexpr char kViewRemedy[] =
    ". XLA passed a view into a larger array. Export the program again with this jax_topk, or put "
    "jax.lax.optimization_barrier around the stored program's operands and results.";

struct Span {
  char* start;
  size_t bytes;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(start); }
  bool Overlaps(const Span& other) const {
    return address() < other.address() + other.bytes && other.address() < address() + bytes;
  }
};

struct Buffers {
  std::vector<Span> spans;
  int64_t rows = 0;  // This device's share, which lowering could not know.
};

// Operands may share memory with each other, because the kernels only read them.
inline void CheckPlacement(const std::vector<Span>& spans, size_t operands) {
  for (size_t i = 0; i < spans.size(); ++i) {
    if (spans[i].address() % kAlignment) {
      Fail("buffer ", i, " is not aligned to ", kAlignment, " bytes", kViewRemedy);
    }
    for (size_t earlier = 0; i >= operands && earlier < i; ++earlier) {
      if (spans[i].Overlaps(spans[earlier])) {
        Fail("buffer ", i, ", a result, overlaps buffer ", earlier, kViewRemedy);
      }
    }
  }
}

inline Buffers CheckedBuffers(const Program& program, ffi::RemainingArgs operands,
                              ffi::RemainingRets results) {
  size_t count = operands.size() + results.size();
  if (count != program.buffers.size()) {
    Fail("the call has ", count, " buffers, but its program takes ", program.buffers.size(),
         kRemedy);
  }
  Buffers checked;
  checked.spans.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    ffi::AnyBuffer buffer = i < operands.size()
                                ? operands.get<ffi::AnyBuffer>(i).value()
                                : *results.get<ffi::AnyBuffer>(i - operands.size()).value();
    auto shape = buffer.dimensions();
    int64_t rows = 1;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= shape[axis];
    int64_t row_bytes = shape.size() ? shape.back() * ffi::ByteWidth(buffer.element_type()) : 0;
    if (i == 0) checked.rows = rows;
    int64_t expected_rows = program.buffers[i].shared ? 1 : checked.rows;
    if (rows != expected_rows || row_bytes != program.buffers[i].row_bytes) {
      Fail("buffer ", i, " has ", rows, " rows of ", row_bytes, " bytes, but the program takes ",
           expected_rows, " rows of ", program.buffers[i].row_bytes, kRemedy);
    }
    checked.spans.push_back({static_cast<char*>(buffer.untyped_data()), buffer.size_bytes()});
  }
  CheckPlacement(checked.spans, operands.size());
  return checked;
}

}  // namespace jax_topk
