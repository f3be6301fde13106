"""Random numbers by Philox4x32-10, laid out as cuRAND does.

A stream is named by a seed and a sequence. Its word `n` is word `n % 4` of the block whose counter
is `(n // 4, sequence)`, so any word can be computed with no state. `T.random_*` take `n` from the
author. `T.rng_*` keep it for each thread, as TileLang does.
"""

from __future__ import annotations

import math
from math import prod
from typing import Any

from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.allocation import allocate
from tilegen.language.constructs.buffers import Buffer
from tilegen.language.constructs.kernel import flat_thread, get_block_binding
from tilegen.language.threads.inline_ptx import one_of
from tilegen.language.tracing.indices import integer
from tilegen.language.tracing.scalars import cos, fma, log, sin, sqrt
from tilegen.language.tracing.tracer import Frame, current_kernel, guarded, on_device, refuse
from tilegen.language.tracing.values import Value, apply, convert, named, select
from tilegen.language.tracing.vectors import lanewise

_PHILOX = "curandStatePhilox4_32_10_t"


def _wide(value: Any, what: str) -> Value:
    return convert(integer(value, what), "uint64")


@lanewise
def random_bits(seed: Any, index: Any, sequence: Any = 0) -> Value:
    """A uint32 that depends only on the three integers. Each four indices share the work."""
    arguments = _wide(seed, "the seed"), _wide(sequence, "the sequence"), _wide(index, "the index")
    return named("random", apply("philox", "uint64", *arguments, result="uint32"))


@lanewise
def random_uniform(seed: Any, index: Any, sequence: Any = 0) -> Value:
    """A float32 between 0 and 1 that is neither, from the top 23 of `random_bits`."""
    return fma(convert(random_bits(seed, index, sequence) >> 9, "float32"), 2.0**-23, 2.0**-24)


@lanewise
def random_normal(seed: Any, index: Any, sequence: Any = 0) -> Value:
    """A standard normal float32, from the words `2 * index` and `2 * index + 1`."""
    first = 2 * convert(integer(index, "the index"), "int64")
    return _normals([random_bits(seed, first + word, sequence) for word in (0, 1)])[0]


def _unit(words: list[Value]) -> Value:
    """cuRAND's number above 0 and up to 1: a float32 from one word, a float64 from two."""
    if len(words) == 1:
        return fma(convert(words[0], "float32"), 2.0**-32, 2.0**-33)
    low, high = (convert(word, "uint64") for word in words)
    return fma(convert(low ^ high << 21, "float64"), 2.0**-53, 2.0**-54)


def _normals(words: list[Value]) -> tuple[Value, Value]:
    """Box and Muller's pair, with half the words for the radius and half for the angle."""
    radius = named("radius", sqrt(-2 * log(_unit(words[: len(words) // 2]))))
    angle = _unit(words[len(words) // 2 :])
    angle = named("angle", angle * angle.dtype(2 * math.pi))
    return radius * sin(angle), radius * cos(angle)


def _private(name: str, dtype: str, *values: Any) -> Buffer:
    array = allocate(len(values), dtype, "local", name)
    for position, value in enumerate(values):
        array[position] = value
    return array


class _Stream:
    """What `T.rng_init` begins: a stream for each thread, and how many words it has given.

    Which thread runs an iteration of a parallel loop is the compiler's choice, and must not show.
    So the loop's iterations, in row-major order, are cut into an equal run for each thread, and an
    iteration computes the words that the owner of its run would have drawn.
    """

    def __init__(self, seed: Any, sequence: Any, offset: Any) -> None:
        self.frame = on_device("T.rng_init").frames[-1]
        given = {"seed": seed, "sequence": sequence, "offset": offset}
        self.origin = [named(name, _wide(value, f"the {name}")) for name, value in given.items()]
        self.drawn = _private("drawn", "uint64", 0)
        #: The latest block of four words, and its number; no block has the first one here.
        self.words, self.block = _private("words", "uint32", *[0] * 4), _private("at", "int64", -1)
        #: For each width: the second of a pair of normals, and whether it is unused.
        self.spares = {
            bits: (_private("normal", f"float{bits}", 0), _private("spare", "bool", False))
            for bits in (32, 64)
        }
        #: For each parallel loop: the words that an iteration takes, as a variable and so far.
        self.loops: dict[Frame, tuple[ex.Var, list[int]]] = {}
        self.is_uneven = False

    def inner_frames(self) -> list[Frame]:
        if not self.frame.is_open:
            refuse(
                f"T.rng_init is in the block of {self.frame.span}, which has ended",
                "Call it before that block.",
            )
        return on_device("a random number").frames[self.frame.depth + 1 :]

    def is_shared_out(self) -> bool:
        return any(frame.kind == "parallel" for frame in self.inner_frames())

    def draw(self, count: int) -> list[Value]:
        if self.is_shared_out():
            words = self._draw_in_loop(count)
        else:
            self.is_uneven |= any(frame.counter is None for frame in self.inner_frames())
            words = [self._draw_alone() for _ in range(count)]
        if self.is_uneven and self.loops:
            refuse(
                "one stream is drawn from in T.Parallel, and outside it under a run-time condition",
                "Call T.rng_init again between the two, or use T.random_uniform(seed, index).",
            )
        return words

    def _draw_alone(self) -> Value:
        seed, sequence, offset = self.origin
        position = named("position", offset + self.drawn[0])
        with guarded((self.block[0] != convert(position >> 2, "int64")).use()):
            for word in range(4):
                self.words[word] = random_bits(seed, position >> 2 << 2 | word, sequence)
            self.block[0] = position >> 2
        self.drawn[0] += 1
        low, high = (select(position & 1 == 0, self.words[n], self.words[n + 1]) for n in (0, 2))
        return named("random", select(position & 2 == 0, low, high))

    def _draw_in_loop(self, count: int) -> list[Value]:
        frames = self.inner_frames()
        loop = next(frame for frame in frames if frame.kind == "parallel")
        inner = [frame for frame in frames[frames.index(loop) + 1 :] if frame.kind != "branch"]
        if any(not (frame.axes or frame.counter) for frame in inner):
            refuse(
                "an iteration of T.Parallel draws a number of times that is not constant",
                "Use T.random_uniform(seed, index), with an index for each draw.",
            )
        iteration, iterations = _flat([loop])
        run = -(-iterations // prod(current_kernel("a random number").threads))
        if loop not in self.loops:
            self._begin(loop, run)
        (each, taken), (trip, trips) = self.loops[loop], _flat(inner)
        seed, sequence, offset = (_in_thread(value, iteration // run) for value in self.origin)
        place = iteration % run * Value(each, loop) + sum(taken) + trip * count
        taken.append(trips * count)
        first = named("position", offset + self.drawn[0] + convert(place, "uint64"))
        return [random_bits(seed, first + word, sequence) for word in range(count)]

    def _begin(self, loop: Frame, run: int) -> None:
        """How many words an iteration takes is known only when the loop has been traced."""
        assert loop.parent is not None
        each, taken = self.loops[loop] = ex.variable("words"), list[int]()
        parent, position = loop.parent, len(loop.parent.body)

        def finish() -> None:
            parent.insert(position, ir.Let(each, ex.const(sum(taken)), span=loop.span))
            self.drawn[0] += run * sum(taken)

        loop.afterwards.append(finish)

    def normal(self, bits: int) -> Value:
        """A thread keeps the second of each pair for its next call. An iteration drops it."""
        if self.is_shared_out():
            return _normals(self.draw(bits // 16))[0]
        (spare, is_kept), was_uneven = self.spares[bits], self.is_uneven
        result = _private("normal", f"float{bits}", spare[0])
        is_even = all(frame.counter for frame in self.inner_frames())
        with guarded((~is_kept[0]).use()):
            result[0], spare[0] = _normals([self._draw_alone() for _ in range(bits // 16)])
        is_kept[0] = ~is_kept[0]
        self.is_uneven = was_uneven or not is_even
        self.draw(0)
        return named("normal", result[0])


def _flat(frames: list[Frame]) -> tuple[Any, int]:
    """The row-major number of the running iteration of these loops, and how many there are."""
    number, count = 0, 1
    for frame in frames:
        for var, extent in frame.axes or filter(None, [frame.counter]):
            number, count = number * extent + Value(var, frame), count * extent
    return number, count


def _in_thread(value: Value, thread: Any) -> Value:
    """What `value` is in another thread: its definition, with that thread's index put in."""
    tracer, own = on_device("a random number"), flat_thread().expr
    earlier = [stmt for frame in tracer.frames for stmt in frame.block()]
    definitions = {stmt.var: stmt.value for stmt in earlier if isinstance(stmt, ir.Let)}
    results = {stmt.result for stmt in earlier if isinstance(stmt, ir.Intrinsic)}

    def spelt_out(expr: ex.Expr) -> ex.Expr:
        used = ex.variables_in(expr)
        if used & results or any(ir.buffer_of(x).scope == "local" for x in ex.loads_in(expr)):
            refuse(
                "T.Parallel draws from a stream whose T.rng_init took a thread's private data",
                "Compute its arguments from indices, or use T.random_uniform(seed, index).",
            )
        inner = {var: spelt_out(definitions[var]) for var in used & definitions.keys()}
        return ex.substitute(expr, {v: e for v, e in inner.items() if own in ex.variables_in(e)})

    expr = ex.substitute(spelt_out(value.use()), {own: convert(thread, "int32").use()})
    return Value(expr, tracer.frames[-1], reads=bool(ex.loads_in(expr)))


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Give each thread stream `seq`, from word `off` on. By default each has its own."""
    kernel = current_kernel("T.rng_init")
    if generator != _PHILOX:
        refuse(f"there is no generator {generator!r}", "Leave `generator` out, for Philox.")
    if seq is None:
        seq = 0
        for dim in (2, 1, 0):
            seq = seq * kernel.grid[dim] + convert(get_block_binding(dim), "int64")
        seq = seq * prod(kernel.threads) + flat_thread()
    kernel.random = _Stream(seed, seq, off)


def _stream(what: str) -> _Stream:
    stream: _Stream | None = current_kernel(what).random
    return stream or refuse(f"{what} has no stream", "Call T.rng_init(seed) first.")


def rng_rand() -> Value:
    """The next uint32 of the thread's stream."""
    return _stream("T.rng_rand").draw(1)[0]


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """The next float of that width: "uniform" is above 0 and up to 1, and "normal" is standard."""
    stream = _stream("T.rng_rand_float")
    one_of(bit, (32, 64), "the width of T.rng_rand_float")
    if one_of(dist, ("uniform", "normal"), "the distribution of T.rng_rand_float") == "normal":
        return stream.normal(bit)
    words = stream.draw(1)
    return _unit(words) if bit == 32 else (convert(words[0], "float64") + 1) * 2.0**-32
