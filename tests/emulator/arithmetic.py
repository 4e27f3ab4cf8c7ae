"""The PTX instructions that only compute. Registers are uint64 arrays with one entry a thread."""

import operator

import ml_dtypes
import numpy as np

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS |= {"geu": lambda a, b: ~(a < b), "leu": lambda a, b: ~(a > b)}  # True for NaN.
_SIMPLE = {
    "mov": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(float) * b + c).astype(np.float32),
    "div": operator.floordiv,
    "rem": operator.mod,
    "neg": operator.neg,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": np.fmin,
    "max": np.fmax,
    "ex2": np.exp2,
    "rcp": np.reciprocal,
    "popc": np.bitwise_count,
    "selp": lambda a, b, condition: np.where(condition.view(f"u{a.itemsize}"), a, b),
}


def bits(kind):
    return 1 if kind == "pred" else int(kind.lstrip("bfsu"))


def typed(register, kind):
    if kind == "pred":
        return register != 0
    raw = register.astype(f"u{bits(kind) // 8}")
    if kind == "bf16":
        return raw.view(ml_dtypes.bfloat16)
    return raw.view({"s": "i", "f": "f"}.get(kind[0], "u") + str(raw.itemsize))


def untyped(value):
    return value.view(f"u{value.itemsize}").astype(np.uint64)


def _convert(target, source, registers):
    if target.endswith("x2"):
        half = ml_dtypes.bfloat16 if target == "bf16x2" else np.float16
        high, low = (untyped(typed(r, source).astype(half)) for r in registers)
        return high << 16 | low
    return typed(registers[0], source).astype(np.float32 if target == "f32" else np.int64)


def _permute(a, b, selector):
    source, result = (b << 32) | (a & 0xFFFFFFFF), 0
    for i in range(4):
        digit = selector >> 4 * i
        byte = (source >> 8 * (digit & 7)) & 0xFF
        result = result | np.where(digit & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    return result


def _logic(a, b, c, table):
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return sum(term for i, term in enumerate(terms) if int(table[0]) >> i & 1)


def compute(parts, registers):
    """The result of the instruction whose dotted name is `parts`."""
    name, kind = parts[0], parts[-1]
    if name == "cvt":
        return _convert(parts[-2], kind, registers)
    if kind == "s16x2":
        return _SIMPLE[name](*(r.astype(np.uint32).view(np.int16) for r in registers)).view("u4")
    values = [typed(register, kind) for register in registers]
    if name == "setp":
        result = _COMPARISONS[parts[1]](*values[:2])
        return _SIMPLE[parts[2]](result, registers[2] != 0) if len(parts) == 4 else result
    if name in ("shl", "shr"):
        shift = np.minimum(registers[1], bits(kind)).astype(values[0].dtype)
        return values[0] << shift if name == "shl" else values[0] >> shift
    if name == "shf":
        joined, shift = registers[1] << 32 | values[0], registers[2] & 31
        return joined << shift >> 32 if parts[1] == "l" else joined >> shift
    if name == "bfe":
        spare = bits(kind) - values[2]
        return values[0] << (spare - values[1]) >> spare
    if name == "bfi":
        mask = ((1 << values[3]) - 1) << values[2]
        return values[1] & ~mask | values[0] << values[2] & mask
    if name == "clz":
        return np.array([bits(kind) - int(value).bit_length() for value in values[0]])
    if name in ("prmt", "lop3"):
        return (_permute if name == "prmt" else _logic)(*registers)
    if "wide" in parts or "hi" in parts:
        product = values[0].astype(np.int64) * values[1].astype(np.int64)
        if "hi" in parts:
            return product >> bits(kind)
        return product + registers[2].astype(np.int64) if name == "mad" else product
    return _SIMPLE[name](*values)
