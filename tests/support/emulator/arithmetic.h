// The instructions that only compute, each written for one thread and run on a whole warp.
#pragma once

#include <cmath>
#include <cstring>

#include "ptx.h"

#define FORMULA(expression)                                                                 \
  InEachLane([=]([[maybe_unused]] Word a, [[maybe_unused]] Word b, [[maybe_unused]] Word c, \
                 [[maybe_unused]] Word d) -> Word { return expression; })

namespace emulator {

template <typename Scalar>
Formula InEachLane(Scalar scalar) {
  return [=](Word* out, const Word* a, const Word* b, const Word* c, const Word* d) {
    Scalar local = scalar;  // So that the compiler knows that `out` changes none of its captures.
#pragma GCC ivdep
    for (int i = 0; i < kLanes; ++i) out[i] = local(a[i], b[i], c[i], d[i]);
  };
}

inline float Float(Word word) {
  float value;
  return std::memcpy(&value, &word, 4), value;
}

inline Word Bits(float value) {
  uint32_t word;
  return std::memcpy(&word, &value, 4), word;
}

inline float FromHalf(Word half) {
  int exponent = half >> 10 & 31, fraction = half & 1023;
  float size = (exponent ? 1024 + fraction : 2 * fraction) * Float((127 + exponent - 25) << 23);
  return std::copysign(exponent < 31 ? size : fraction ? NAN : INFINITY, half & 0x8000 ? -1 : 1);
}

inline Word ToHalf(float value, bool brain) {
  Word bits = Bits(value);
  if (std::isnan(value)) return 0x7FFF;
  if (brain) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  float size = std::min(std::fabs(value), 65536.0f);
  int exponent = std::max(std::ilogb(size), -14);
  return (bits >> 16 & 0x8000) |
         (((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent)));
}

struct Type {
  int bits;
  bool is_signed, is_float;

  explicit Type(const std::string& name)
      : bits(name == "pred" ? 1 : atoi(name.c_str() + name.find_first_of("12368"))),
        is_signed(name[0] == 's'),
        is_float(name.find('f') != name.npos) {}

  Word Cut(Word word) const { return word << (64 - bits) >> (64 - bits); }
  Word Sign() const { return Word(is_signed) << (bits - 1); }
  Word Extend(Word word) const { return (Cut(word) ^ Sign()) - Sign(); }
  Word Rank(Word word) const { return Cut(word) ^ Sign(); }  // Ordered as the values are.
  Word Min(Word a, Word b) const { return Cut(Rank(a) < Rank(b) ? a : b); }
  Word Max(Word a, Word b) const { return Cut(Rank(a) < Rank(b) ? b : a); }
  __int128 operator()(Word word) const { return __int128(Rank(word)) - Sign(); }
};

template <typename Value>
Word Compare(Word relation, Value a, Value b) {  // The bits stand for <, =, > and unordered.
  Word less = a < b;
  Word equal = a == b;
  Word greater = a > b;
  return relation >> (3 - 3 * less - 2 * equal - greater) & 1;
}

// A comparison may be combined with a predicate.
template <typename Test>
Formula Combined(const Instruction& it, Test test) {
  Word negated = it.operands.back().negated;
  if (it.Has("xor")) return FORMULA(test(a, b) ^ (c ^ negated));
  if (it.Has("and")) return FORMULA(test(a, b) & (c ^ negated));
  return it.Has("or") ? FORMULA(test(a, b) | (c ^ negated)) : FORMULA(test(a, b));
}

inline Formula Comparison(const Instruction& it, Type type) {
  static const std::map<std::string, int> relations = {{"lt", 1}, {"eq", 2}, {"le", 3}, {"gt", 4},
                                                       {"ne", 5}, {"ge", 6}, {"nu", 7}, {"na", 8}};
  int relation = relations.at(it.parts[1].substr(0, 2)) | (it.parts[1].back() == 'u' ? 8 : 0);
  auto floats = [=](Word a, Word b) { return Compare(relation, Float(a), Float(b)); };
  auto integers = [=](Word a, Word b) { return Compare(relation, type.Rank(a), type.Rank(b)); };
  return type.is_float ? Combined(it, floats) : Combined(it, integers);
}

inline Formula Conversion(const Instruction& it, Type from) {
  std::string name = it.parts.end()[-2];
  Type to(name);
  bool brain = name[0] == 'b';
  if (name.back() == '2' && to.bits == 16) {
    return FORMULA(ToHalf(Float(a), brain) << 16 | ToHalf(Float(b), brain));
  }
  if (to.is_float && from.is_float && from.bits == 16)
    return FORMULA(std::isnan(FromHalf(a)) ? 0x7FFFFFFF : Bits(FromHalf(a)));
  if (to.is_float && !from.is_float) return FORMULA(Bits(float(from(a))));
  if (!to.is_float && from.is_float && (it.Has("rzi") || it.Has("rni"))) {
    long double most = to.Cut(-1) >> to.is_signed, least = to.is_signed ? -most - 1 : 0;
    auto round = it.Has("rzi") ? truncl : rintl;
    return FORMULA(
        std::isnan(Float(a)) ? 0 : to.Cut(__int128(std::clamp(round(Float(a)), least, most))));
  }
  return to.is_float || from.is_float ? nullptr : FORMULA(to.Cut(from.Extend(a)));
}

inline Word Permute(Word a, Word b, Word selector) {
  Word result = 0, bytes = b << 32 | uint32_t(a);
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    Word byte = bytes >> 8 * (selector & 7) & 255;
    result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

inline Word Logic(Word a, Word b, Word c, Word table) {
  Word result = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return uint32_t(result);
}

// Unlike std::fmax, it ignores a signalling NaN too, and puts +0 above -0.
inline float Larger(float a, float b) {
  return std::isnan(b) || a > b || (a == b && std::signbit(b)) ? a : b;
}

inline Formula FloatFormula(const Instruction& it) {
  float least = it.Has("ftz") ? 0x1p-126f : 0;
  constexpr Word kNan = 0x7FFFFFFF;  // The only NaN that a GPU's arithmetic gives.
  bool spreads_nan = it.Has("NaN");
  auto out = [=](float value) {
    return std::isnan(value) ? kNan : Bits(std::fabs(value) < least ? value * 0 : value);
  };
  return std::map<std::string, Formula>{
      {"add", FORMULA(out(Float(a) + Float(b)))},
      {"sub", FORMULA(out(Float(a) - Float(b)))},
      {"mul", FORMULA(out(Float(a) * Float(b)))},
      {"div", FORMULA(out(Float(a) / Float(b)))},
      {"fma", FORMULA(out(std::fma(Float(a), Float(b), Float(c))))},
      {"min", FORMULA(spreads_nan && std::isunordered(Float(a), Float(b))
                          ? kNan
                          : out(-Larger(-Float(a), -Float(b))))},
      {"max", FORMULA(spreads_nan && std::isunordered(Float(a), Float(b))
                          ? kNan
                          : out(Larger(Float(a), Float(b))))},
      {"neg", FORMULA(out(-Float(a)))},
      {"abs", FORMULA(out(std::fabs(Float(a))))},
      {"ex2", FORMULA(out(std::exp2(Float(a))))},
      {"lg2", FORMULA(out(std::log2(Float(a))))},
      {"rcp", FORMULA(out(1 / Float(a)))},
      {"sqrt", FORMULA(out(std::sqrt(Float(a))))},
  }[it.parts[0]];
}

inline Formula IntegerFormula(const Instruction& it, Type t) {
  int down = it.Has("hi") ? t.bits : 0;
  Type product = it.Has("wide") ? Type(t.bits == 16 ? "b32" : "b64") : t;
  if (down == 64) return it.Has("mul") ? FORMULA((unsigned __int128)t(a) * t(b) >> 64) : nullptr;
  auto times = [=](Word a, Word b) { return t.Extend(a) * t.Extend(b) >> down; };
  auto shifted = [=](Word a, uint32_t by) {
    Word fill = a & t.Sign() ? ~Word(0) : 0;
    return (by < 64 ? (t.Extend(a) ^ fill) >> by : 0) ^ fill;
  };
  bool left = it.Has("l");
  auto length = [=](Word a) { return t.Cut(a) ? 64 - __builtin_clzll(t.Cut(a)) : 0; };
  auto reverse = [=](Word a, Word result = 0) {
    for (int i = 0; i < t.bits; ++i) result = result << 1 | (a >> i & 1);
    return result;
  };
  return std::map<std::string, Formula>{
      {"add", FORMULA(t.Cut(a + b))},
      {"sub", FORMULA(t.Cut(a - b))},
      {"mul", FORMULA(product.Cut(times(a, b)))},
      {"mad", FORMULA(product.Cut(times(a, b) + c))},
      {"div", FORMULA(t(b) ? t.Cut(t(a) / t(b)) : 0)},
      {"rem", FORMULA(t(b) ? t.Cut(t(a) % t(b)) : 0)},
      {"min", FORMULA(t.Min(a, b))},
      {"max", FORMULA(t.Max(a, b))},
      {"abs", FORMULA(t.Cut(std::max(t(a), -t(a))))},
      {"neg", FORMULA(t.Cut(-a))},
      {"not", FORMULA(t.Cut(~a))},
      {"and", FORMULA(t.Cut(a & b))},
      {"or", FORMULA(t.Cut(a | b))},
      {"xor", FORMULA(t.Cut(a ^ b))},
      {"shl", FORMULA(uint32_t(b) < 64 ? t.Cut(a << uint32_t(b)) : 0)},
      {"shr", FORMULA(t.Cut(shifted(a, b)))},
      {"shf", FORMULA(t.Cut((b << 32 | t.Cut(a)) >> (left ? 32 - c % 32 : c % 32)))},
      {"bfe", FORMULA(t.Cut(t(t(a) >> b << (t.bits - c)) >> (t.bits - c)))},
      {"bfi", FORMULA(t.Cut(b ^ ((b ^ a << c) & ((Word(1) << d) - 1) << c)))},
      {"szext", FORMULA(uint32_t(b) < 32 ? a % (Word(1) << b) : a)},  // The unsigned, clamped one.
      {"popc", FORMULA(__builtin_popcountll(t.Cut(a)))},
      {"clz", FORMULA(t.bits - length(a))},
      {"bfind", FORMULA(uint32_t(length(a) - 1))},
      {"brev", FORMULA(reverse(a))},
      {"prmt", FORMULA(Permute(a, b, c))},
      {"lop3", FORMULA(Logic(a, b, c, d))},
      {"mapa", FORMULA(b << 24 | (a & 0xFFFFFF))},  // A shared address has its block's rank on top.
  }[it.parts[0]];
}

// Empty for an instruction that does more than compute, or that is unknown.
inline Formula FormulaOf(const Instruction& it) {
  const std::string &name = it.parts[0], &kind = it.parts.back();
  if (kind != "pred" && !isdigit(kind.back())) return nullptr;
  Type type(kind);
  if (name == "mov" && it.operands.size() == 3) {
    Type half(type.bits == 64 ? "b32" : "b16");
    return it.unpacks ? nullptr : FORMULA(half.Cut(a) | half.Cut(b) << half.bits);
  }
  if (name == "mov" || it.Has("param")) return FORMULA(type.Cut(a));
  if (name == "selp") return FORMULA(type.Cut(c ? a : b));
  if (name == "setp") return Comparison(it, type);
  if (name == "cvt") return Conversion(it, type);
  if (kind == "s16x2") {
    auto half = [type, is_min = name == "min"](Word a, Word b) {
      return is_min ? type.Min(a, b) : type.Max(a, b);
    };
    return name == "min" || name == "max" ? FORMULA(half(a, b) | half(a >> 16, b >> 16) << 16)
                                          : nullptr;
  }
  return kind == "f32" ? FloatFormula(it) : type.is_float ? nullptr : IntegerFormula(it, type);
}

}  // namespace emulator
