// The launches of one custom call, as every stored format decodes to them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace jax_topk {

constexpr char kRemedy[] = ". Make this call through jax_topk, and export or compile it again.";

struct Layout {
  int64_t row_bytes;
  bool shared;  // One vector for all the rows.
};

struct Argument {
  enum Kind : int64_t { kConstant = 0, kBuffer = 1, kRows = 2 };
  int64_t kind, value;
};

struct Image {
  std::string name, digest, symbol, cubin;
};

struct Launch {
  int64_t image, threads, shared_bytes, rows_per_block, blocks_per_row, cluster;
  bool dependent;
  std::vector<Argument> arguments;
};

struct Plan {
  int64_t most_rows;
  std::vector<Launch> launches;
};

// Everything for one architecture.
struct Variant {
  int64_t capability;  // 90 for sm_90.
  std::vector<Image> images;
  std::vector<Plan> plans;  // The last one takes any number of rows.
};

struct Program {
  std::vector<Layout> buffers;  // Each operand, then each result. The first is not shared.
  std::vector<Variant> variants;
};

}  // namespace jax_topk
