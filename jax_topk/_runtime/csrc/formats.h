// Decodes a custom call's `program` attribute.
//
// Exported programs store these encodings, so neither ever changes. docs/architecture.md specifies
// both, and program.py writes the second.
#pragma once

#include <cstring>
#include <string_view>

#include "error.h"
#include "program.h"

namespace jax_topk {

constexpr size_t kChecksumBytes = 8;
constexpr size_t kDigestBytes = 32;
constexpr int64_t kMostThreads = 1024;
constexpr int64_t kMostClusterBlocks = 16;
constexpr size_t kMostArguments = 64;

inline uint32_t Crc32(std::string_view data) {
  uint32_t crc = ~0u;
  for (unsigned char byte : data) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
  }
  return ~crc;
}

// The items of a braced list are evaluated in order, so a record can be read as one.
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

  int64_t Count() { return Integer(1, INT32_MAX); }
  bool Flag() { return Integer(0, 1); }
  std::string String() { return std::string(Take(Integer())); }

  template <typename ReadItem>
  auto List(ReadItem read, int64_t least = 1, int64_t most = INT64_MAX) {
    std::vector<decltype(read())> items;
    for (int64_t count = Integer(least, most); count > 0; --count) items.push_back(read());
    return items;
  }

  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

inline void Require(bool condition, const char* otherwise) {
  if (!condition) Fail("the call's `program` attribute ", otherwise, kRemedy);
}

inline std::vector<Argument> ReadArguments(Reader& in, const Program& program) {
  auto read = [&]() -> Argument {
    int64_t kind = in.Integer(Argument::kConstant, Argument::kRows);
    if (kind == Argument::kBuffer) return {kind, in.Integer(0, program.buffers.size() - 1)};
    return {kind, in.Integer(INT64_MIN)};
  };
  return in.List(read, 0, kMostArguments);
}

// The first format has one list of launches, each with an image for every architecture.
inline Program ReadFirstFormat(Reader& in) {
  Program program{in.List([&] { return Layout{in.Integer(1), false}; }), {}};
  for (int64_t index = 0, launches = in.Integer(1); index < launches; ++index) {
    std::string name = in.String();
    Launch launch{
        index, in.Integer(1, kMostThreads), in.Integer(0, INT32_MAX), in.Count(), in.Count(), 1,
        false, ReadArguments(in, program)};
    size_t images = in.Integer(1);
    Require(index == 0 || images == program.variants.size(), "mixes architectures");
    for (size_t i = 0; i < images; ++i) {
      int64_t capability = in.Integer();
      if (index == 0) program.variants.push_back({capability, {}, {{INT64_MAX, {}}}});
      Variant& variant = program.variants[i];
      Require(variant.capability == capability, "mixes architectures");
      variant.images.push_back({name, in.String(), in.String(), in.String()});
      variant.plans[0].launches.push_back(launch);
    }
  }
  return program;
}

inline Launch ReadLaunch(Reader& in, const Program& program, const Variant& variant) {
  Launch launch{in.Integer(0, variant.images.size() - 1),
                in.Integer(1, kMostThreads),
                in.Integer(0, INT32_MAX),
                in.Count(),
                in.Count(),
                in.Integer(1, kMostClusterBlocks),
                in.Flag(),
                ReadArguments(in, program)};
  Require(launch.blocks_per_row % launch.cluster == 0, "has a cluster that spans rows");
  return launch;
}

inline Variant ReadVariant(Reader& in, const Program& program) {
  Variant variant{in.Integer(), {}, {}};
  variant.images =
      in.List([&] { return Image{in.String(), in.String(), in.String(), in.String()}; });
  variant.plans = in.List([&] {
    Plan plan{in.Integer(1), in.List([&] { return ReadLaunch(in, program, variant); })};
    Require(!plan.launches[0].dependent, "starts with a dependent launch");
    return plan;
  });
  Require(variant.plans.back().most_rows == INT64_MAX, "has no plan for many rows");
  return variant;
}

inline Program ReadSecondFormat(Reader& in) {
  Program program{in.List([&] { return Layout{in.Integer(1), in.Flag()}; }), {}};
  Require(!program.buffers[0].shared, "starts with a shared buffer");
  program.variants = in.List([&] { return ReadVariant(in, program); });
  return program;
}

// Identifies a program without decoding it.
inline std::string_view ProgramDigest(std::string_view data) {
  return Reader(data).Take(kChecksumBytes + kDigestBytes);
}

inline Program ReadProgram(int format, std::string_view data) {
  Reader in(data);
  int64_t checksum = in.Integer(INT64_MIN);
  Require(checksum == Crc32(in.rest()), "is damaged");
  in.Take(kDigestBytes);
  Program program = format == 1 ? ReadFirstFormat(in) : ReadSecondFormat(in);
  Require(in.rest().empty(), "has bytes left over");
  return program;
}

}  // namespace jax_topk
