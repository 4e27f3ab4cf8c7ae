"""Control flow, memory and collectives of one thread block."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.emulator.arithmetic import bits, compute, typed, untyped

_SPACING = 40  # Buffer i starts at address (i + 1) << 40.
_SHARED_START = 1024
_EXITED = 1 << 30
_COLLECTIVES = ("shfl", "vote", "redux", "bar")


class Instruction(NamedTuple):
    guard: str | None
    parts: list[str]
    operands: list[str]


@cache
def parse(path):
    """The instructions of a PTX file's one kernel, and where its labels point."""
    text = re.sub(r"//.*", "", path.read_text())
    code, labels = [], {}
    for statement in text[text.index("\n{") :].split(";"):
        statement = statement.lstrip("{} \n\t")
        while match := re.match(r"(\$\w+):[{\s]*", statement):
            labels[match[1]], statement = len(code), statement[match.end() :]
        if match := re.match(r"(?:@(\S+)\s+)?([a-z][\w.]*)\s*(.*)", statement, re.DOTALL):
            operands = re.findall(r"\{[^}]*\}|[^,\s]+", match[3])
            code.append(Instruction(match[1], match[2].split("."), operands))
    return code, labels


def _garbage(size):
    return np.random.default_rng(size).integers(0, 256, size, np.uint8)


def _places(array, offsets, size):
    assert (offsets % size == 0).all(), "misaligned access"
    assert (offsets >= 0).all() and (offsets + size <= array.size).all(), "access out of bounds"
    return array, offsets[:, None] + np.arange(size)


class Memory:
    def __init__(self):
        self.buffers = []

    def add(self, data):
        self.buffers.append(data.reshape(-1).copy())
        return len(self.buffers) << _SPACING

    def add_garbage(self, size):
        return self.add(_garbage(size))

    def contents(self, address):
        return self.buffers[(int(address) >> _SPACING) - 1]


class Block:
    def __init__(self, program, arguments, memory, index, threads, shared_bytes):
        self.code, self.labels = program
        self.arguments, self.memory, self.shared = arguments, memory, _garbage(shared_bytes)
        self.threads = np.arange(threads, dtype=np.uint64)
        self.registers = {
            "%tid.x": self.threads,
            "%ctaid.x": np.full_like(self.threads, index),
            "%lanemask_eq": 1 << (self.threads % 32),
            "__dynamic_shmem__0": np.full_like(self.threads, _SHARED_START),
        }
        self.places = np.zeros(threads, int)  # Each thread's next instruction.

    def run(self):
        """Advances the threads that are furthest behind, so that branches meet again."""
        with np.errstate(all="ignore"):
            while (self.places < _EXITED).any():
                waiting = np.unique(self.places[self.places < _EXITED])
                assert any(self._advance(at) for at in waiting), "deadlock"

    def _advance(self, start):
        active, at, joins = self.places == start, start, set(self.places.tolist())
        while at == start or at not in joins:
            guard, parts, operands = self.code[at]
            if parts[0] in _COLLECTIVES:
                ready = self._arrived(active, parts, operands)
                self.places[active & ~ready], active = at, ready
                if not active.any():
                    return at != start
            mask = active if guard is None else active & (self.read(guard) != 0)
            at += 1
            if parts[0] in ("bra", "ret"):
                self.places[active] = at
                self.places[mask] = self.labels[operands[0]] if operands else _EXITED
                return True
            if mask.any():
                self._execute(parts, operands, mask)
        self.places[active] = at
        return True

    def _arrived(self, active, parts, operands):
        if parts[:2] != ["bar", "sync"]:
            return np.repeat(active.reshape(-1, 32).all(axis=1), 32)
        needed = self.read(operands[1])[active][0] if len(operands) == 2 else len(active)
        return active & (active.sum() == needed)

    def read(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if operand[0] == "!":
            return untyped(self.read(operand[1:]) == 0)
        if operand[0] == "%":
            return np.full_like(self.threads, 0xBAD0BAD)
        number = int(operand[2:], 16) if operand[:2] == "0f" else int(operand.rstrip("U"), 0)
        return self.registers.setdefault(operand, np.full_like(self.threads, number % 2**64))

    def write(self, name, value, mask):
        value = untyped(value)
        if not name.startswith("%rd"):
            value &= 0xFFFF if name.startswith("%rs") else 0xFFFFFFFF
        self.registers[name] = np.where(mask, value, self.registers.get(name, 0xBAD0BAD))

    def _execute(self, parts, operands, mask):
        name = parts[0]
        if name in ("ld", "st", "cp", "red", "atom"):
            getattr(self, f"_{name}")(parts, operands, mask)
        elif name == "prefetch":
            self._locate("global", operands[0], mask, 1)
        elif name in _COLLECTIVES:
            if name != "bar":
                target, _, in_range = operands[0].partition("|")
                self.write(target, self._across_warp(parts, operands), mask)
                if in_range:  # Only `shfl.up` is used with this second result.
                    self.write(in_range, self.threads % 32 >= self.read(operands[2]), mask)
        elif name == "mov" and "{" in operands[0] + operands[1]:
            self._repack(*map(self._names, operands), bits(parts[-1]) // 2, mask)
        else:
            self.write(operands[0], compute(parts, [self.read(o) for o in operands[1:]]), mask)

    def _names(self, operand):
        return re.findall(r"[^{},\s]+", operand)

    def _repack(self, targets, sources, half, mask):
        value = self.read(sources[0])
        if len(sources) == 2:
            self.write(targets[0], value % 2**half | self.read(sources[1]) << half, mask)
        else:
            self.write(targets[0], value % 2**half, mask)
            self.write(targets[1], value >> half, mask)

    def _across_warp(self, parts, operands):
        value, lanes = self.read(operands[1]), (self.threads % 32).astype(int)
        if parts[0] == "shfl":
            step = self.read(operands[2]).astype(int) % 32
            source = {"bfly": lanes ^ step, "idx": step, "up": lanes - step, "down": lanes + step}
            source = np.where(source[parts[2]] // 32 == 0, source[parts[2]], lanes)
            return value[self.threads.astype(int) - lanes + source]
        if parts[2] == "ballot":
            return np.repeat((value << self.threads % 32).reshape(-1, 32).sum(axis=1), 32)
        warps = typed(value, parts[-1]).reshape(-1, 32)
        return np.repeat(getattr(warps, parts[2])(axis=1), 32)

    def _locate(self, space, operand, mask, size):
        base, _, displacement = operand.strip("[]").partition("+")
        addresses = self.read(base)[mask].astype(np.int64) + int(displacement or 0)
        if space == "shared":
            return _places(self.shared, addresses % 2**32 - _SHARED_START, size)
        start = addresses[0] >> _SPACING << _SPACING
        return _places(self.memory.contents(start), addresses - start, size)

    def _ld(self, parts, operands, mask):
        if parts[1] == "param":
            argument = self.arguments[int(operands[1].strip("[]").rpartition("_")[2])]
            return self.write(operands[0], np.full_like(self.threads, argument), mask)
        names, size = self._names(operands[0]), bits(parts[-1]) // 8
        array, places = self._locate(parts[1], operands[1], mask, size * len(names))
        for name, column in zip(names, array[places].view(f"u{size}").T, strict=True):
            value = np.zeros_like(self.threads)
            value[mask] = column
            self.write(name, value, mask)

    def _st(self, parts, operands, mask):
        names, size = self._names(operands[1]), bits(parts[-1]) // 8
        array, places = self._locate(parts[1], operands[0], mask, size * len(names))
        columns = [self.read(name)[mask].astype(f"u{size}") for name in names]
        array[places] = np.stack(columns, axis=1).view(np.uint8)

    def _cp(self, parts, operands, mask):
        if operands:
            size = int(operands[2])
            source, places = self._locate("global", operands[1], mask, size)
            self.shared[self._locate("shared", operands[0], mask, size)[1]] = source[places]

    def _words(self, operand, mask):
        words = self.shared[: self.shared.size // 4 * 4].view(np.uint32)
        return words, self._locate("shared", operand, mask, 4)[1][:, 0] // 4

    def _red(self, parts, operands, mask):
        np.add.at(*self._words(operands[0], mask), self.read(operands[1])[mask].astype(np.uint32))

    def _atom(self, parts, operands, mask):
        (words, places), before = self._words(operands[1], mask), np.zeros_like(self.threads)
        # Last thread first: arrival order must not matter, so avoid the natural one.
        for thread, place in zip(np.flatnonzero(mask)[::-1], places[::-1], strict=True):
            before[thread] = words[place]
            words[place] += self.read(operands[2])[thread].astype(np.uint32)
        self.write(operands[0], before, mask)
