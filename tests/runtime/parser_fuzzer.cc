// Mutates stored programs, mends their checksums, and decodes them. A program that decodes must be
// safe to launch, so it also reads all that the launcher would.
// Usage: parser_fuzzer COUNT FORMAT FILE...
#include <fstream>
#include <iostream>
#include <map>
#include <random>

#include "formats.h"

using namespace jax_topk;

static int64_t Walk(const Program& program) {
  uint64_t sum = program.buffers[0].row_bytes + program.variants[0].images[0].name.size();
  for (const Variant& variant : program.variants) {
    if (variant.plans.back().most_rows != INT64_MAX) std::abort();
    for (const Plan& plan : variant.plans) {
      for (const Launch& launch : plan.launches) {
        if (launch.arguments.size() > kMostArguments) std::abort();
        sum += variant.images[launch.image].cubin.size() + 9 / launch.rows_per_block +
               9 / launch.blocks_per_row + 9 / launch.cluster;
        for (auto [kind, value] : launch.arguments) {
          if (kind == Argument::kBuffer) sum += program.buffers[value].row_bytes;
        }
      }
    }
  }
  return sum;
}

static void Mutate(std::string& data, std::mt19937_64& random) {
  const int64_t edges[] = {0,  1,    2,         3,         -1,        17,
                           65, 1025, INT32_MAX, 1ll << 31, INT64_MAX, INT64_MIN};
  size_t at = random() % data.size(), size = random() % 4 ? 8 * (random() % 9) : random() % 200;
  switch (random() % 8) {
    case 0:
      data.erase(at, size);
      break;
    case 1:
      data.insert(at, data.substr(random() % data.size(), size));
      break;
    case 2:
      data.resize(at);
      break;
    case 3:
      data[at] ^= 1 << random() % 8;
      break;
    default:
      data.replace(at, 8, reinterpret_cast<const char*>(&edges[random() % 12]), 8);
  }
  data.resize(std::max(data.size(), kChecksumBytes));
}

int main(int count, char** arguments) {
  std::vector<std::string> seeds;
  for (int i = 3; i < count; ++i) {
    std::ifstream file(arguments[i], std::ios::binary);
    seeds.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  std::mt19937_64 random(0);
  std::map<std::string, int64_t> outcomes;
  for (int64_t left = std::stoll(arguments[1]); left > 0; --left) {
    std::string data = seeds[random() % seeds.size()];
    for (int times = 1 + random() % 3; times > 0; --times) Mutate(data, random);
    int64_t checksum = Crc32(std::string_view(data).substr(kChecksumBytes));
    std::memcpy(data.data(), &checksum, kChecksumBytes);
    std::vector<char> exact(data.begin(), data.end());  // So that one byte too far is caught.
    try {
      Program program = ReadProgram(std::stoi(arguments[2]), {exact.data(), exact.size()});
      [[maybe_unused]] volatile int64_t sum = Walk(program);
      ++outcomes["accepted"];
    } catch (const std::runtime_error& error) {
      ++outcomes[std::strstr(error.what(), "damaged") ? "damaged" : "refused"];
    }
  }
  for (const auto& [outcome, times] : outcomes) std::cout << outcome << " " << times << "\n";
}
