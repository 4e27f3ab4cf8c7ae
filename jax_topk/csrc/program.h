// The launches of one custom call, decoded from its `program` attribute.
//
// Exported programs store this encoding, so it never changes under the same target name.
// docs/architecture.md specifies it, and jax_topk/_program.py writes it.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "error.h"

namespace jax_topk {

constexpr size_t kChecksumBytes = 8;
constexpr size_t kDigestBytes = 32;
constexpr char kRemedy[] =
    ". Make this call through jax_topk.topk, and export or compile the program again.";

struct Argument {
  enum Kind : int64_t { kConstant = 0, kBuffer = 1, kRows = 2 };
  int64_t kind, value;
};

struct Image {
  int64_t capability;  // 90 for sm_90.
  std::string digest, symbol, cubin;
};

struct Launch {
  std::string name;
  int64_t threads, shared_bytes, rows_per_block, blocks_per_row;
  std::vector<Argument> arguments;
  std::vector<Image> images;
};

struct Program {
  std::vector<int64_t> row_bytes;  // Of each operand, then of each result.
  std::vector<Launch> launches;
};

inline uint32_t Crc32(std::string_view data) {
  uint32_t crc = ~0u;
  for (unsigned char byte : data) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
  }
  return ~crc;
}

class Reader {
 public:
  explicit Reader(std::string_view data) : rest_(data) {}

  std::string_view Take(size_t size) {
    if (size > rest_.size()) Fail("the call's `program` attribute is truncated", kRemedy);
    std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  int64_t Integer(int64_t least = 0, int64_t most = INT64_MAX) {
    int64_t value;
    std::memcpy(&value, Take(sizeof value).data(), sizeof value);
    if (value < least || value > most) {
      Fail("the call's `program` attribute holds ", value, " where ", least, " to ", most,
           " belongs", kRemedy);
    }
    return value;
  }

  std::string String() { return std::string(Take(Integer())); }
  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

// Identifies a program without decoding it.
inline std::string_view ProgramDigest(std::string_view data) {
  return Reader(data).Take(kChecksumBytes + kDigestBytes);
}

inline Launch ReadLaunch(Reader& in, int64_t buffers) {
  // The items of a braced list are evaluated in order.
  Launch launch{in.String(),
                in.Integer(1, 1024),
                in.Integer(0, INT32_MAX),
                in.Integer(1, INT32_MAX),
                in.Integer(1, INT32_MAX),
                {},
                {}};
  for (int64_t count = in.Integer(); count > 0; --count) {
    int64_t kind = in.Integer(Argument::kConstant, Argument::kRows);
    int64_t most = kind == Argument::kBuffer ? buffers - 1 : INT64_MAX;
    launch.arguments.push_back({kind, in.Integer(0, most)});
  }
  for (int64_t count = in.Integer(1); count > 0; --count) {
    launch.images.push_back({in.Integer(), in.String(), in.String(), in.String()});
  }
  return launch;
}

inline Program ReadProgram(std::string_view data) {
  Reader in(data);
  int64_t checksum = in.Integer(INT64_MIN);
  if (checksum != Crc32(in.rest())) Fail("the call's `program` attribute is damaged", kRemedy);
  in.Take(kDigestBytes);
  Program program;
  for (int64_t count = in.Integer(1); count > 0; --count)
    program.row_bytes.push_back(in.Integer(1));
  for (int64_t count = in.Integer(1); count > 0; --count) {
    program.launches.push_back(ReadLaunch(in, program.row_bytes.size()));
  }
  return program;
}

}  // namespace jax_topk
