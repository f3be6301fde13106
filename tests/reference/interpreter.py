"""A sequential NumPy interpreter of tile IR: the oracle that compiled kernels are compared with.

Blocks run one after another, and so do statements. A statement runs for all its *lanes* at once:
the block's threads, or the iterations of a `Parallel` loop. A value is an array with one element
per lane, or with no dimensions if all lanes agree; a mask says which lanes take part.

Nothing here knows about layouts, pipelines, barriers or targets, so none of them can change an
answer. A program whose answer would depend on them raises `Undefined`.
"""

import itertools
import math

import numpy as np

from tests.reference.scalars import (
    BINARY,
    COMBINERS,
    apply,
    convert,
    is_float,
    numpy_dtype,
    widen,
)
from tilegen.ir import nodes
from tilegen.ir.expr import SIGNED, called, constant, dtype_of, is_ceildiv


class Undefined(Exception):
    """The program has no single meaning: it races, strays outside a tile or fails an assertion."""


def interpret(function, *arguments):
    """Runs `function` on all its parameters, in order. Arrays are written in place."""
    host = _Lanes(1, {}, {}, {})
    with np.errstate(all="ignore"):
        for parameter, argument in zip(function.params, arguments, strict=True):
            if isinstance(parameter, nodes.Buffer):
                _bind_tensor(host, parameter, argument)
            else:
                host.bind(parameter, argument)
        for buffer in (*function.params, *function.workspaces):
            if isinstance(buffer, nodes.Buffer):
                shape = host.shape(buffer)
                if buffer in function.workspaces:
                    host.memory[buffer] = _uninitialised(shape, buffer.dtype)
                assert host.memory[buffer].shape == shape, f"{buffer.name} should be {shape}"
        for kernel in function.kernels:
            _launch(host, kernel)


def _bind_tensor(host, buffer, array):
    assert array.dtype == numpy_dtype(buffer.dtype), f"{buffer.name} should be {buffer.dtype}"
    host.memory[buffer] = array
    strides = [stride // array.itemsize for stride in array.strides]
    sizes = (*buffer.shape, *(buffer.strides or ()))
    for size, value in zip(sizes, (*array.shape, *strides), strict=False):
        if type(size).__name__ == "Var":
            host.bind(size, value)


def _launch(host, kernel):
    grid = [range(host.uniform(extent)) for extent in kernel.grid]
    for place in itertools.product(*reversed(grid)):
        block = _Lanes(kernel.threads, dict(host.values), dict(host.memory), {})
        block.bind(kernel.thread, np.arange(kernel.threads))
        for var, index in zip(kernel.blocks, reversed(place), strict=True):
            block.bind(var, index)
        block.run(kernel.body)


def _expanded(stored, words, step):
    """The whole of a sparse matrix. Each stored float32 has two indices, of its two halves."""
    indices = (words[..., None] >> np.arange(0, 16, 2) & 3).reshape(len(words), -1)
    places = (indices + np.arange(indices.shape[1]) // 2 * 4)[:, ::step] // step
    whole = np.zeros((len(stored), 2 * stored.shape[1]), stored.dtype)
    np.put_along_axis(whole, places, stored, 1)
    return whole


def _patch_matrix(image, window):
    padded = np.pad(image, [(0, 0), *[(window.pad, window.pad)] * 2, (0, 0)])
    reach, step, gap = window.reach, window.stride, window.dilation
    taps = np.lib.stride_tricks.sliding_window_view(padded, (reach, reach), (1, 2))
    taps = np.moveaxis(taps[:, ::step, ::step, :, ::gap, ::gap], 3, -1)
    return taps.reshape(-1, window.size**2 * image.shape[3])


def _uninitialised(shape, dtype):
    dtype = numpy_dtype(dtype)
    return np.full(shape, np.nan if is_float(dtype) else 0x55).astype(dtype)


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


class _Lanes:
    """The threads of a block, or the iterations of one `Parallel` loop."""

    def __init__(self, count, values, memory, private):
        self.count = count
        self.values = values
        self.memory = memory
        #: Local buffers, with the lane as their first dimension.
        self.private = private
        self.mask = np.ones(count, bool)
        #: The lanes that have left the innermost loop, and those that have left this trip of it.
        self.broken = self.skipping = np.zeros(count, bool)

    # Expressions

    def bind(self, var, value):
        self.values[var.__chandle__()] = convert(value, dtype_of(var))

    def under(self, condition, action, argument):
        """`action(argument)` in the active lanes where `condition` holds; None if in none."""
        outer, self.mask = self.mask, self.mask & condition
        result = action(argument) if self.mask.any() else None
        self.mask = outer
        return result

    def value(self, expr):
        kind = type(expr).__name__
        if kind == "Var":
            if expr.__chandle__() not in self.values:
                raise Undefined(f"{expr} has no value here")
            return self.values[expr.__chandle__()]
        if dtype_of(expr) in SIGNED and is_ceildiv(expr):  # Its sum does not overflow.
            a, b = (self.value(part).astype(object) for part in (expr.a.a, expr.b))
            return np.asarray((a + b - 1) // np.where(b == 0, 1, b), dtype_of(expr))
        if kind in BINARY:
            a, b = self.value(expr.a), self.value(expr.b)
            return convert(BINARY[kind](widen(a), widen(b)), dtype_of(expr))
        match kind:
            case "IntImm":
                return np.asarray(int(expr.value), dtype_of(expr))
            case "FloatImm":
                return convert(float(expr.value), dtype_of(expr))
            case "Cast":
                return convert(self.value(expr.value), dtype_of(expr))
            case "Not" | "BitwiseNot":
                return np.asarray(~self.value(expr.a))
            case "And" | "Or":
                a = self.value(expr.a)
                undecided = a if kind == "And" else ~a
                b = self.under(undecided, self.value, expr.b)
                return a if b is None else np.where(undecided, b, a)
            case "Select":
                condition = self.value(expr.condition)
                a = self.under(condition, self.value, expr.true_value)
                b = self.under(~condition, self.value, expr.false_value)
                return b if a is None else a if b is None else np.where(condition, a, b)
            case "TensorLoad":
                return self.load(nodes.buffer_of(expr), expr.indices)
            case "Call":
                name, arguments = called(expr)
                return apply(name, dtype_of(expr), [self.value(each) for each in arguments])
        raise NotImplementedError(f"{kind} is not an expression of tile IR")

    def spread(self, value):
        return np.broadcast_to(value, (self.count,))

    def uniform(self, expr):
        """The integer on which all active lanes agree."""
        if (known := constant(expr)) is not None:
            return known
        values = self.spread(self.value(expr))[self.mask]
        if (values != values[0]).any():
            raise Undefined(f"{expr} differs between the threads of a tile operation")
        return int(values[0])

    # Memory

    def shape(self, buffer):
        return tuple(self.uniform(size) for size in buffer.shape)

    def array(self, buffer):
        lanes = (self.count,) if buffer.scope == "local" else ()
        if buffer.patches:
            return _patch_matrix(self.array(buffer.patches[0]), buffer.patches[1])
        if not buffer.is_reshaped:
            buffer = buffer.root
        if buffer.base is not None:
            assert buffer.strides is None, "strided views are not interpreted"
            bits = self.array(buffer.base).reshape(-1).view(numpy_dtype(buffer.dtype))
            return bits.reshape(lanes + self.shape(buffer))
        home = self.private if lanes else self.memory
        if buffer not in home:
            assert buffer.scope != "global", "tensors over device addresses are not interpreted"
            home[buffer] = _uninitialised(lanes + self.shape(buffer), buffer.dtype)
        return home[buffer]

    def locate(self, buffer, indices):
        """The array, the active lanes that fall inside it, and their elements."""
        array = self.array(buffer)
        place = [self.spread(self.value(index)) for index in indices]
        if buffer.scope == "local":
            place.insert(0, np.arange(self.count))
        inside = self.mask
        for index, size in zip(place, array.shape, strict=True):
            inside = inside & (index >= 0) & (index < size)
        if buffer.scope != "global" and (inside != self.mask).any():
            raise Undefined(f"an index is outside {buffer.name}")
        return array, inside, tuple(index[inside].astype(np.int64) for index in place)

    def load(self, buffer, indices):
        array, inside, place = self.locate(buffer, indices)
        result = np.zeros(self.count, array.dtype)
        result[inside] = array[place]
        return result

    def store(self, buffer, indices, value):
        array, inside, place = self.locate(buffer, indices)
        value = self.spread(value)[inside]
        assert value.dtype == array.dtype, f"a store of {value.dtype} to {buffer.name}"
        array[place] = value
        if not _same(array[place], value).all():
            raise Undefined(f"two lanes store different values to one element of {buffer.name}")

    def window(self, region):
        """The part of a region that lies inside its buffer: as a view, and as a tile's slices."""
        array = self.array(region.buffer)
        lanes = (slice(None),) * (region.buffer.scope == "local")
        in_buffer, in_tile = [], []
        sizes = array.shape[len(lanes) :]
        for start, extent, size in zip(region.starts, region.extents, sizes, strict=True):
            start = self.uniform(start)
            low, high = max(start, 0), min(start + extent, size)
            if high - low < extent and region.buffer.scope != "global":
                raise Undefined(f"a region reaches outside {region.buffer.name}")
            in_buffer.append(slice(low, max(low, high)))
            in_tile.append(slice(low - start, max(low, high) - start))
        return array[(*lanes, *in_buffer)], (*lanes, *in_tile)

    def read(self, region):
        assert region.buffer.scope != "local", "local buffers are not tiles"
        view, part = self.window(region)
        tile = np.zeros(region.extents, view.dtype)
        tile[part] = view
        return tile

    def write(self, region, tile):
        view, part = self.window(region)
        view[...] = convert(tile, view.dtype).reshape(region.extents)[part]

    # Statements

    def run(self, block):
        for statement in block:
            self.under(~self.skipping, getattr(self, f"run_{type(statement).__name__}"), statement)

    def run_Let(self, let):
        self.bind(let.var, self.value(let.value))

    def run_Store(self, store):
        self.store(store.buffer, store.indices, self.value(store.value))

    def run_If(self, branch):
        condition = self.value(branch.condition)
        self.under(condition, self.run, branch.then)
        self.under(~condition, self.run, branch.otherwise)

    def repeat(self, starts_trip, body):
        outer = self.mask, self.broken, self.skipping
        self.broken = np.zeros(self.count, bool)
        for trip in itertools.count():
            self.skipping = self.broken
            self.mask = self.mask & ~self.broken
            if not self.mask.any():
                break
            self.mask = self.mask & starts_trip(trip)
            self.run(body)
        self.mask, self.broken, self.skipping = outer

    def run_For(self, loop):
        extent = self.value(loop.extent)

        def starts_trip(trip):
            self.bind(loop.var, trip)
            return trip < extent

        self.repeat(starts_trip, loop.body)

    def run_While(self, loop):
        self.repeat(lambda trip: self.value(loop.condition), loop.body)

    def run_Break(self, _):
        self.broken = self.broken | self.mask
        self.skipping = self.skipping | self.mask

    def run_Continue(self, _):
        self.skipping = self.skipping | self.mask

    def run_Parallel(self, loop):
        """Any thread may run an iteration, so it sees only what the threads agree on."""
        count = math.prod(loop.extents)
        values, private = {}, {}
        for key, value in self.values.items():
            each = self.spread(value)[self.mask]
            if value.ndim == 0 or _same(each, each[0]).all():
                values[key] = np.asarray(each[0])
        for buffer, array in self.private.items():
            each = array[self.mask]
            agreed = np.where(
                _same(each, each[0]).all(axis=0), each[0], _uninitialised((), buffer.dtype)
            )
            private[buffer] = np.repeat(agreed[None], count, axis=0)
        iterations = _Lanes(count, values, self.memory, {k: v.copy() for k, v in private.items()})
        for var, index in zip(loop.vars, np.indices(loop.extents), strict=True):
            iterations.bind(var, index.ravel())
        iterations.run(loop.body)
        for buffer, before in private.items():
            if not _same(before, iterations.private[buffer]).all():
                del self.private[buffer]

    def run_Copy(self, copy):
        assert not copy.asynchronous, "explicit asynchrony is not interpreted"
        tile = convert(self.read(copy.src), copy.dst.buffer.dtype).reshape(copy.dst.extents)
        self.write(copy.dst, widen(tile) + widen(self.read(copy.dst)) if copy.add else tile)

    def matrix(self, region, dims, transposed=False):
        tile = np.moveaxis(self.read(region), dims, (0, 1))
        tile = tile.reshape(tile.shape[:2]).astype(np.float64 if is_float(tile.dtype) else np.int64)
        return tile.T if transposed else tile

    def run_Gemm(self, gemm):
        assert not (gemm.asynchronous or gemm.pair), "explicit asynchrony is not interpreted"
        a = self.matrix(gemm.a, gemm.dims[0], gemm.transpose_a)
        b = self.matrix(gemm.b, gemm.dims[1], gemm.transpose_b)
        if scales := gemm.scales:
            a = a * widen(self.read(scales.a)).reshape(len(a), -1).repeat(scales.block_a, 1)
            b = b * widen(self.read(scales.b)).reshape(len(b.T), -1).repeat(scales.block_b, 1).T
        if gemm.extras:
            (extra,) = gemm.extras
            assert extra.name == "metadata", "only its emitter knows what another extra means"
            words = self.matrix(extra.region, extra.dims)
            a = _expanded(a, words, step=2 if gemm.a.buffer.dtype == "float32" else 1)
        product = -(a @ b) if gemm.negate_a != gemm.negate_b else a @ b
        if not self.uniform(gemm.clear):
            product += self.matrix(gemm.c, gemm.dims[2])
        rows, columns = gemm.dims[2]
        self.write(gemm.c, product if rows < columns else product.T)

    def run_Reduce(self, reduce):
        terms = widen(convert(self.read(reduce.src), reduce.dst.buffer.dtype))
        terms = np.abs(terms) if reduce.absolute else terms
        combine = COMBINERS[reduce.kind]
        if reduce.propagate_nan:
            combine = {"max": np.maximum, "min": np.minimum}.get(reduce.kind, combine)
        # The terms alone, with no +0.0 before them to change the sign of a zero.
        result = np.reshape(combine.reduce(terms, reduce.dim, initial=None), reduce.dst.extents)
        if not reduce.clear:
            result = combine(result, widen(self.read(reduce.dst)))
        self.write(reduce.dst, result)

    def run_Intrinsic(self, intrinsic):
        result = None
        match intrinsic.name, intrinsic.args:
            case "atomic", (operation, _, place, value):
                result = self.atomic(COMBINERS[operation], place, self.spread(self.value(value)))
            case "atomic_load", (_, place):
                result = self.load(place.buffer, place.starts)
            case "atomic_store", (_, place, value):
                self.store(place.buffer, place.starts, self.value(value))
            case "assert" | "assume", (*message, condition):
                if not self.spread(self.value(condition))[self.mask].all():
                    raise Undefined(f"{intrinsic.span}: {condition} is false {message}")
            case "sync_threads" | "sync_warp" | "print", _:
                pass
            case name, _:
                raise NotImplementedError(f"{name} is not interpreted")
        if intrinsic.result is not None:
            self.bind(intrinsic.result, result)

    def atomic(self, combine, region, values):
        """Applies the updates in lane order, and returns what each lane found."""
        array, inside, place = self.locate(region.buffer, region.starts)
        found = np.zeros(self.count, array.dtype)
        for lane, *element in zip(np.flatnonzero(inside), *place, strict=True):
            found[lane] = old = array[tuple(element)]
            array[tuple(element)] = convert(combine(widen(old), widen(values[lane])), array.dtype)
        return found
