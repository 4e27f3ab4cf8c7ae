// Parses the PTX of one kernel.
#pragma once

#include <algorithm>
#include <array>
#include <fstream>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "error.h"

namespace emulator {

using jax_topk::Fail;
using Word = uint64_t;  // A register in one thread, extended with zeros.
constexpr int kLanes = 32;
using Register = std::array<Word, kLanes>;
using Formula = std::function<void(Word* out, const Word*, const Word*, const Word*, const Word*)>;

struct Operand {
  int slot;
  int64_t offset;  // Of an address.
  bool negated;    // Of a predicate.
};

// What an instruction does, if it has no formula. Names are too slow to compare while running.
enum class Kind { kBranch, kReturn, kBarrier, kCollective, kTiles, kUnpack, kMemory };

inline Kind KindOf(const std::string& name) {
  if (name == "bra") return Kind::kBranch;
  if (name == "ret" || name == "exit") return Kind::kReturn;
  if (name == "shfl" || name == "vote" || name == "redux") return Kind::kCollective;
  if (name.rfind("bar", 0) == 0) return Kind::kBarrier;
  return name == "mma" ? Kind::kTiles : name == "mov" ? Kind::kUnpack : Kind::kMemory;
}

struct Instruction {
  Kind kind;
  std::string text;
  std::vector<std::string> parts;  // Of the dotted name.
  std::vector<Operand> operands;   // A vector's registers count one by one.
  Operand guard{-1, 0, false};
  bool unpacks = false;  // The results are a vector.
  Formula formula;       // If it only computes.
  bool is_global = false, is_read_only = false;

  bool Has(const char* part) const { return std::count(parts.begin(), parts.end(), part); }
};

inline std::vector<std::string> Split(const std::string& text, const char* separators) {
  std::vector<std::string> tokens;
  for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != text.npos;) {
    size_t end = text.find_first_of(separators, at);
    tokens.push_back(text.substr(at, end - at));
    at = end;
  }
  return tokens;
}

// Registers, parameters, labels and constants all get a slot.
struct Code {
  std::vector<Instruction> instructions;
  std::map<std::string, int> slots;
  size_t slot_count = 0;  // Once they are shared.
  std::map<std::string, Word> constants;
  std::set<int> labels;  // The instructions that have one.
  std::vector<int> parameter_bytes;
  int threads = 0;

  int Slot(const std::string& name) { return slots.emplace(name, slots.size()).first->second; }

  Operand ReadOperand(std::string token) {
    bool negated = token[0] == '!';
    std::vector<std::string> sum = Split(token.substr(negated), "+");
    std::string name = sum[0].substr(std::min(sum[0].rfind("_param_"), sum[0].size()));
    int slot = Slot(name.empty() ? sum[0] : name);
    if (token.rfind("0f", 0) == 0) {
      constants[sum[0]] = std::stoull(token.substr(2), nullptr, 16);
    } else if (isdigit(token[0]) || token[0] == '-') {
      constants[sum[0]] = std::stoull(sum[0], nullptr, 0);
    }
    return {slot, sum.size() > 1 ? std::stoll(sum[1]) : 0, negated};
  }

  void ReadStatement(const std::string& text) {
    Instruction it;
    it.text = text;
    for (const std::string& token : Split(text, " \t\n,{}[]|")) {
      if (token.back() == ':') {
        constants[token.substr(0, token.size() - 1)] = instructions.size();
        labels.insert(instructions.size());
      } else if (token[0] == '.') {
        return;
      } else if (token[0] == '@') {
        it.guard = ReadOperand(token.substr(1));
      } else if (it.parts.empty()) {
        it.parts = Split(token, ".");
        it.unpacks = text[text.find_first_not_of(" \t", text.find(token) + token.size())] == '{';
      } else {
        it.operands.push_back(ReadOperand(token));
      }
    }
    if (it.parts.empty()) return;
    it.kind = KindOf(it.parts[0]);
    it.is_global = it.Has("global") && it.parts[0] != "cp";  // A copy's first address is shared.
    it.is_read_only = it.Has("nc");
    instructions.push_back(it);
  }

  explicit Code(const std::string& path) {
    std::ifstream file(path);
    if (!file) Fail("cannot read ", path);
    std::string body;
    for (std::string line; std::getline(file, line);) {
      line = line.substr(0, line.find("//"));
      std::vector<std::string> words = Split(line, " \t,");
      if (line == "{" || !body.empty()) {
        body += line + "\n";
      } else if (!words.empty() && words[0] == ".param") {
        parameter_bytes.push_back(std::stoi(words[1].substr(2)) / 8);
      } else if (!words.empty() && words[0] == ".reqntid") {
        threads = std::stoi(words[1]);
      }
    }
    for (const std::string& statement : Split(body, ";")) ReadStatement(statement + " ");
  }
};

}  // namespace emulator
