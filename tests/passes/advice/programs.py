"""Kernels at full size, each with the ordinary variants that make it slow.

A comment such as `# softmax` marks a line that the advice must name.
"""

import tilegen.language as T

ROWS, F16, F32 = T.GemmWarpPolicy.FullRow, "float16", "float32"


def product(kind="plain", M=4096, N=4096, K=4096, tile=(128, 256, 64), stages=3, threads=256):
    """A GEMM. `kind` changes how A is loaded, what the loop multiplies, or the epilogue."""
    m, n, k = tile

    @T.prim_func
    def gemm(
        A: T.Tensor((M, K), F16),
        B: T.Tensor((K, N), F16),
        B2: T.Tensor((K, N), F16),
        Raw: T.Tensor((K, N), "bfloat16"),
        Rows: T.Tensor((M,), "int32"),
        C: T.Tensor((M, N), F16),
    ):
        with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=threads) as (bx, by):  # kernel
            a, b = T.alloc_shared((m, k), F16), T.alloc_shared((k, n), F16)
            b2 = T.alloc_shared((k, n), F16)
            raw = T.alloc_shared((k, n), "bfloat16")
            c, c2 = T.alloc_fragment((m, n), F32), T.alloc_fragment((m, n), F32)
            if kind == "unswizzled":
                T.annotate_layout({a: T.Layout((m, k), lambda i, j: i * k + j)})
            if kind == "polling":
                while T.atomic_load(Rows[0]) == 0:  # poll
                    pass
            if kind == "initial":
                T.copy(C[by * m, bx * n], c)
            else:
                T.clear(c)
            if kind == "gated":
                T.clear(c2)
            for step in T.Pipelined(T.ceildiv(K, k), num_stages=stages):  # loop
                if kind in ("gathered", "gathered once"):
                    for i, j in T.Parallel(m, k):  # gather
                        a[i, j] = A[Rows[by * m + i], step * k + j]
                elif kind == "some pages":
                    for page in T.serial(m // 16):
                        row = Rows[by * (m // 16) + page] * 16
                        if row >= 0:
                            T.copy(A[row, step * k], a[page * 16 : page * 16 + 16, :])  # page
                else:
                    T.copy(A[by * m, step * k], a)  # load of A
                if kind == "computed":
                    T.copy(Raw[step * k, bx * n], raw)
                    for i, j in T.Parallel(k, n):  # conversion
                        b[i, j] = T.exp2(T.log2(T.cast(raw[i, j], "float32")))
                elif kind == "converted on the way":
                    T.copy(Raw[step * k, bx * n], b)  # converting load
                else:
                    T.copy(B[step * k, bx * n], b)  # load of B
                T.gemm(a, b, c)  # product
                if kind in ("gated", "summed"):
                    T.copy(B2[step * k, bx * n], b2)
                    T.gemm(a, b2, c2 if kind == "gated" else c)  # second product
            if kind == "gated":
                for i, j in T.Parallel(m, n):
                    c[i, j] *= c2[i, j]
            if kind == "gathered once":
                Rows[by * m + bx] = 0
            if kind == "activated":
                for i, j in T.Parallel(m, n):  # epilogue
                    c[i, j] = T.tanh(c[i, j]) * T.exp(c[i, j])
            T.copy(c, C[by * m, bx * n])

    return gemm


def attention(kind="plain", tokens=4096, heads=32, dim=128, n=128, stages=2, threads=256):
    m, shape = threads // 2, (heads, tokens, dim)

    @T.prim_func
    def forward(
        Q: T.Tensor(shape, F16),
        K: T.Tensor(shape, F16),
        V: T.Tensor(shape, F16),
        Pages: T.Tensor((tokens // 16,), "int32"),
        Out: T.Tensor(shape, F16),
    ):
        with T.Kernel(tokens // m, heads, threads=threads) as (bx, head):
            q, k = T.alloc_shared((m, dim), F16), T.alloc_shared((n, dim), F16)
            v = T.alloc_shared((n, dim), F16)
            s, p = T.alloc_fragment((m, n), F32), T.alloc_fragment((m, n), F16)
            out = T.alloc_fragment((m, dim), F32)
            peak, old, part, total = (T.alloc_fragment((m,), F32) for _ in range(4))
            T.copy(Q[head, bx * m, 0], q)
            T.fill(peak, -1e30)
            T.clear(total)
            T.clear(out)
            for step in T.Pipelined(tokens // n, num_stages=stages):  # keys
                if kind == "paged":
                    for i, j in T.Parallel(n, dim):  # paged keys
                        k[i, j] = K[head, Pages[step * (n // 16) + i // 16] * 16 + i % 16, j]
                else:
                    T.copy(K[head, step * n, 0], k)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=ROWS)  # scores
                T.copy(peak, old)
                T.reduce_max(s, peak, dim=1, clear=False)
                for i in T.Parallel(m):
                    old[i] = T.exp2(old[i] - peak[i])
                if kind == "narrowed at once":
                    for i, j in T.Parallel(m, n):  # narrow softmax
                        p[i, j] = T.exp2(s[i, j] - peak[i])
                    T.reduce_sum(p, part, dim=1)
                else:
                    for i, j in T.Parallel(m, n):  # softmax
                        s[i, j] = T.exp2(s[i, j] - peak[i])
                    T.reduce_sum(s, part, dim=1)
                    T.copy(s, p)
                if kind != "moved":
                    for i in T.Parallel(m):
                        total[i] = total[i] * old[i] + part[i]
                for i, j in T.Parallel(m, dim):
                    out[i, j] *= old[i]
                T.copy(V[head, step * n, 0], v)
                T.gemm(p, v, out, policy=ROWS)  # values
                if kind == "moved":
                    for i in T.Parallel(m):  # moved
                        total[i] = total[i] * old[i] + part[i]
            for i, j in T.Parallel(m, dim):
                out[i, j] /= total[i]
            T.copy(out, Out[head, bx * m, 0])

    return forward


def recurrence(rows=128 * 132, width=128, steps=1024):
    """Each product needs all of the last one's result, as in a recurrent network."""

    @T.prim_func
    def recurrent(X: T.Tensor((rows, width), F16), W: T.Tensor((steps, width, width), F16)):
        with T.Kernel(rows // 128, threads=128) as b:
            state, w = T.alloc_shared((128, width), F16), T.alloc_shared((width, width), F16)
            total = T.alloc_fragment((128, width), F32)
            T.copy(X[b * 128, 0], state)
            for step in T.Pipelined(steps, num_stages=4):
                T.copy(W[step, :, :], w)
                T.gemm(state, w, total, clear_accum=True)  # product
                for i, j in T.Parallel(128, width):  # activation
                    state[i, j] = T.tanh(total[i, j])
            T.copy(state, X[b * 128, 0])

    return recurrent


def row_sums(by="threads", rows=1 << 16, columns=4096):
    """Each thread adds up a row, or each warp does."""
    each = 128 if by == "threads" else 4

    @T.prim_func
    def sums(A: T.Tensor((rows, columns), F32), Out: T.Tensor((rows,), F32)):
        with T.Kernel(T.ceildiv(rows, each), threads=128) as b:  # rows
            thread, total = T.get_thread_binding(), T.alloc_var(F32, 0.0)
            if by == "threads":
                for j in T.serial(columns):
                    total += A[b * each + thread, j]  # along a row
                Out[b * each + thread] = total
            else:
                for j in T.serial(columns // 32):
                    total += A[b * each + thread // 32, j * 32 + thread % 32]
                T.atomic_add(Out[b * each + thread // 32], T.warp_reduce_sum(total))

    return sums


def transpose(kind, size=8192):
    """By threads: "direct", or through a "plain", "padded" or "inferred" tile. Or by "tiles"."""

    @T.prim_func
    def transposed(X: T.Tensor((size, size), F32), Y: T.Tensor((size, size), F32)):
        with T.Kernel(size // 32, size // 32, threads=256) as (bx, by):
            lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
            tile = T.alloc_shared((32, 33 if kind == "padded" else 32), F32)
            if kind == "plain":
                T.annotate_layout({tile: T.Layout((32, 32), lambda i, j: i * 32 + j)})
            if kind == "direct":
                for r in T.unroll(4):
                    x, y = bx * 32 + lane, by * 32 + r * 8 + warp
                    Y[x, y] = X[y, x]  # direct
            elif kind == "tiles":
                for i, j in T.Parallel(32, 32):
                    Y[bx * 32 + i, by * 32 + j] = X[by * 32 + j, bx * 32 + i]
            else:
                for r in T.unroll(4):
                    tile[r * 8 + warp, lane] = X[by * 32 + r * 8 + warp, bx * 32 + lane]
                for r in T.unroll(4):
                    Y[bx * 32 + r * 8 + warp, by * 32 + lane] = tile[lane, r * 8 + warp]  # column

    return transposed


def stream(kind="plain", size=1 << 26, each=2048, threads=256):
    """Y = 2 X, from places that `kind` picks."""

    @T.prim_func
    def doubled(
        X: T.Tensor((size * (8 if kind == "strided" else 1),), F32),
        Places: T.Tensor((size,), "int32"),
        Y: T.Tensor((size,), F32),
    ):
        with T.Kernel(T.ceildiv(size, each), threads=threads) as b:
            for i in T.Parallel(each):  # elements
                at = b * each + i
                if kind == "strided":
                    Y[at] = 2 * X[at * 8]  # strided
                elif kind == "gathered":
                    Y[at] = 2 * X[Places[at]]  # gathered
                elif kind == "rows":
                    row = Places[at // 512]
                    Y[at] = 2 * X[row * 512 + at % 512]
                elif kind == "neighbours":
                    Y[at] = X[at - 1] + X[at] + X[at + 1]
                elif kind == "pairs":
                    Y[at] = X[at // 2 * 2] + X[at // 2 * 2 + 1]
                else:
                    Y[at] = 2 * X[at]

    return doubled


def naive_product(size=2048):
    @T.prim_func
    def naive(A: T.Tensor((size, size), F32), C: T.Tensor((size, size), F32)):
        with T.Kernel(size // 32, size // 32, threads=1024) as (bx, by):
            thread, total = T.get_thread_binding(), T.alloc_var(F32, 0.0)
            row, column = by * 32 + thread // 32, bx * 32 + thread % 32
            for k in T.serial(size):
                total += A[row, k] * A[k, column]  # dot product
            C[row, column] = total

    return naive


def tree_sums(size=1 << 26):
    """At each level, the threads that are left are the first, and their words are far apart."""

    @T.prim_func
    def sums(X: T.Tensor((size,), F32), Y: T.Tensor((size // 256,), F32)):
        with T.Kernel(size // 256, threads=256) as b:
            thread, parts = T.get_thread_binding(), T.alloc_shared((256,), F32)
            parts[thread] = X[b * 256 + thread]
            for level in T.serial(8):
                if 2 * thread << level < 256:
                    parts[2 * thread << level] += parts[(2 * thread + 1) << level]  # level
            Y[b] = parts[0]

    return sums


def grid_stride(blocks, threads, size=1 << 26):
    @T.prim_func
    def total(X: T.Tensor((size,), F32), Out: T.Tensor((blocks * threads,), F32)):
        with T.Kernel(blocks, threads=threads) as b:
            own, mine = b * threads + T.get_thread_binding(), T.alloc_var(F32, 0.0)
            for step in T.serial(T.ceildiv(size, blocks * threads)):
                mine += X[step * blocks * threads + own]  # one word
            Out[own] = mine

    return total
