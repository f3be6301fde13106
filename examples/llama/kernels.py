"""The kernels of a Llama model. Each takes n tokens: the whole prompt, and then one at a time.

Products take float16 and sum in float32, and the residual stream X stays in float32. `Position[0]`
counts the tokens in the cache. It lives on the device, so one graph serves every step.
"""

import math

import tilegen
import tilegen.language as T

#: A projection's block makes this many features, of at most this many tokens.
FEATURES, TOKENS = 64, 64
LOWEST = -1e30

capacity = T.dynamic("capacity")


@tilegen.jit
def embed(Tokens, Position, Table, X):
    n, vocabulary, hidden = T.const("n, vocabulary, hidden")
    Tokens: T.Tensor((capacity,), T.int32)
    Position: T.Tensor((1,), T.int32)
    Table: T.Tensor((vocabulary, hidden), T.float16)
    X: T.Tensor((n, hidden), T.float32)
    with T.Kernel(n) as t:
        T.copy(Table[Tokens[Position[0] + t], :], X[t, :])


@tilegen.jit
def rms_norm(X, Weight, epsilon, rows):
    """Normalises the last `rows` rows of X."""
    n, hidden = T.const("n, hidden")
    X: T.Tensor((n, hidden), T.float32)
    Weight: T.Tensor((hidden,), T.float32)
    Y = T.empty((rows, hidden), T.float16)
    with T.Kernel(rows, threads=256) as t:
        x = T.alloc_fragment((T.align_up(hidden, 1024),), T.float32)
        squares = T.alloc_fragment(x.shape, T.float32)
        total = T.alloc_fragment((1,), T.float32)
        T.copy(X[n - rows + t, 0], x)
        for j in T.Parallel(*x.shape):
            squares[j] = x[j] * x[j]
        T.reduce_sum(squares, total)
        for j in T.Parallel(*x.shape):
            Y[t, j] = x[j] * T.rsqrt(total[0] / hidden + epsilon) * Weight[j]
    return Y


@T.macro
def project(X, W, Bias, token, feature):
    """The tile of X @ W.T + Bias that starts at [token, feature], in shared memory.

    Decoding is bound by reading W once. So W is the tensor core's tall operand, which it takes
    straight from a deep ring of asynchronous copies, and the few tokens are the narrow one.
    """
    columns = min(max(tilegen.next_power_of_2(X.shape[0]), 8), TOKENS)
    depth = 128 if columns <= 16 else 64
    w = T.alloc_shared((FEATURES, depth), T.float16)
    x = T.alloc_shared((columns, depth), T.float16)
    total = T.alloc_fragment((FEATURES, columns), T.float32)
    y = T.alloc_shared((columns, FEATURES), T.float32)
    T.clear(total)
    for k in T.Pipelined(T.ceildiv(W.shape[1], depth), num_stages=4):
        T.copy(W[feature, k * depth], w)
        T.copy(X[token, k * depth], x)
        T.gemm(w, x, total, transpose_B=True)
    for j, t in T.Parallel(FEATURES, columns):
        y[t, j] = total[j, t] + Bias[feature + j]
    return y


@tilegen.jit
def rotary_qkv(X, W, Bias, Angles, Position, K, V):
    """Projects to queries, keys and values, and rotates neighbouring features of the first two.

    Keys and values join the cache. Q has a row for each token and each head of a group.
    """
    n, hidden, features, kv_heads, dim = T.const("n, hidden, features, kv_heads, dim")
    X: T.Tensor((n, hidden), T.float16)
    W: T.Tensor((features, hidden), T.float16)
    Bias: T.Tensor((features,), T.float32)
    Angles: T.Tensor((capacity, dim), T.float32)  # A cosine and a sine for each pair.
    Position: T.Tensor((1,), T.int32)
    K: T.Tensor((kv_heads, capacity, dim), T.float16)
    V: T.Tensor((kv_heads, capacity, dim), T.float16)
    heads = features // dim - 2 * kv_heads
    group = heads // kv_heads
    Q = T.empty((kv_heads, n * group, dim), T.float16)
    with T.Kernel(T.ceildiv(n, TOKENS), T.ceildiv(features, FEATURES)) as (bx, by):
        y = project(X, W, Bias, bx * TOKENS, by * FEATURES)
        start = Position[0]
        for i, j in T.Parallel(min(n, TOKENS), FEATURES):
            t = bx * TOKENS + i
            head, d = divmod(by * FEATURES + j, dim)
            if t < n:
                cos, sin = Angles[start + t, d // 2 * 2], Angles[start + t, d // 2 * 2 + 1]
                rotated = y[i, j] * cos + y[i, j ^ 1] * (sin if j % 2 == 1 else -sin)
                if head < heads:
                    Q[head // group, t * group + head % group, d] = rotated
                elif head < heads + kv_heads:
                    K[head - heads, start + t, d] = rotated
                else:
                    V[head - heads - kv_heads, start + t, d] = y[i, j]
    return Q


@tilegen.jit(pass_configs={"tl.enable_fast_math": True})
def attend(Q, K, V, Position, group, splits):
    """Causal attention over the cache. The heads of a group share one pass over their keys.

    One token makes too few blocks to fill a GPU, so `splits` blocks each take a run of the keys,
    and a second launch merges their results (flash decoding).
    """
    kv_heads, rows, dim = T.const("kv_heads, rows, dim")
    Q: T.Tensor((kv_heads, rows, dim), T.float16)
    K: T.Tensor((kv_heads, capacity, dim), T.float16)
    V: T.Tensor((kv_heads, capacity, dim), T.float16)
    Position: T.Tensor((1,), T.int32)
    Out = T.empty((rows // group, kv_heads * group * dim), T.float16)
    Part = T.alloc_global((kv_heads, splits, rows, dim), T.float32)
    Peak = T.alloc_global((kv_heads, splits, rows), T.float32)
    Total = T.alloc_global((kv_heads, splits, rows), T.float32)
    width, scale = T.align_up(dim, 64), math.log2(math.e) / math.sqrt(dim)

    with T.Kernel(T.ceildiv(rows, 16), splits, kv_heads) as (bx, split, head):
        q = T.alloc_shared((16, width), T.float16)
        k = T.alloc_shared((64, width), T.float16)
        v = T.alloc_shared((64, width), T.float16)
        weights = T.alloc_shared((16, 64), T.float16)
        scores = T.alloc_fragment((16, 64), T.float32)
        out = T.alloc_fragment((16, width), T.float32)
        peak, shrink, total = [T.alloc_fragment((16,), T.float32) for _ in range(3)]

        start, row = Position[0], bx * 16
        steps = (start + (T.min(row + 16, rows) - 1) // group) // 64 + 1
        T.copy(Q[head, row, 0], q)
        T.fill(peak, LOWEST)
        T.clear(total)
        T.clear(out)
        first, end = steps * split // splits, steps * (split + 1) // splits
        for step in T.Pipelined(first, end, num_stages=2 if dim <= 128 else 1):
            T.copy(K[head, step * 64, 0], k)
            T.copy(V[head, step * 64, 0], v)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(16, 64):
                seen = step * 64 + j <= start + (row + i) // group
                scores[i, j] = scores[i, j] * scale if seen else -math.inf
            T.copy(peak, shrink)
            T.reduce_max(scores, peak, dim=1, clear=False)
            for i, j in T.Parallel(16, 64):
                scores[i, j] = T.exp2(scores[i, j] - peak[i])
            for i in T.Parallel(16):
                shrink[i] = T.exp2(shrink[i] - peak[i])
                total[i] *= shrink[i]
            T.reduce_sum(scores, total, dim=1, clear=False)
            for i, j in T.Parallel(16, width):
                out[i, j] *= shrink[i]
            T.copy(scores, weights)
            T.gemm(weights, v, out)
        T.copy(out, Part[head, split, row, 0])
        T.copy(peak, Peak[head, split, row])
        T.copy(total, Total[head, split, row])

    with T.Kernel(rows, kv_heads, threads=64) as (row, head):
        for j in T.Parallel(dim):
            highest, above, below = [T.alloc_var(T.float32, x) for x in (LOWEST, 0, 0)]
            for split in T.serial(splits):
                highest = T.max(highest, Peak[head, split, row])
            for split in T.serial(splits):
                share = T.exp2(Peak[head, split, row] - highest)
                above += share * Part[head, split, row, j]
                below += share * Total[head, split, row]
            Out[row // group, (head * group + row % group) * dim + j] = above / below
    return Out


@tilegen.jit(pass_configs={"tl.enable_fast_math": True})
def swiglu(X, W, Bias):
    """silu(gate) * up, where the rows of W are those of the two projections in turn."""
    n, hidden, features = T.const("n, hidden, features")
    X: T.Tensor((n, hidden), T.float16)
    W: T.Tensor((features, hidden), T.float16)
    Bias: T.Tensor((features,), T.float32)
    Y = T.empty((n, features // 2), T.float16)
    with T.Kernel(T.ceildiv(n, TOKENS), T.ceildiv(features, FEATURES)) as (bx, by):
        y = project(X, W, Bias, bx * TOKENS, by * FEATURES)
        for i, j in T.Parallel(min(n, TOKENS), FEATURES // 2):
            gate, up = y[i, 2 * j], y[i, 2 * j + 1]
            Y[bx * TOKENS + i, by * FEATURES // 2 + j] = gate * T.sigmoid(gate) * up
    return Y


@tilegen.jit
def linear(X, W, Bias, Y, add):
    """Y = X @ W.T + Bias; or with `add`, Y += that."""
    n, hidden, features = T.const("n, hidden, features")
    X: T.Tensor((n, hidden), T.float16)
    W: T.Tensor((features, hidden), T.float16)
    Bias: T.Tensor((features,), T.float32)
    Y: T.Tensor((n, features), T.float32)
    with T.Kernel(T.ceildiv(n, TOKENS), T.ceildiv(features, FEATURES)) as (bx, by):
        y = project(X, W, Bias, bx * TOKENS, by * FEATURES)
        for i, j in T.Parallel(min(n, TOKENS), FEATURES):
            t, feature = bx * TOKENS + i, by * FEATURES + j
            Y[t, feature] = Y[t, feature] + y[i, j] if add else y[i, j]


@tilegen.jit
def choose(Logits, Tokens, Position, count: T.int32):
    """Moves Position on by `count`, and puts the token of the first largest logit there.

    Where no logit is a number, that is `vocabulary`, which is no token.
    """
    vocabulary = T.const("vocabulary")
    Logits: T.Tensor((1, vocabulary), T.float32)
    Tokens: T.Tensor((capacity,), T.int32)
    Position: T.Tensor((1,), T.int32)
    with T.Kernel(1, threads=512):
        logits, best = [T.alloc_fragment((4096,), T.float32) for _ in range(2)]
        token = T.alloc_fragment((4096,), T.int32)
        largest, first = T.alloc_fragment((1,), T.float32), T.alloc_fragment((1,), T.int32)
        T.fill(best, -math.inf)
        T.fill(token, vocabulary)
        for start in T.serial(0, vocabulary, 4096):
            T.copy(Logits[0, start], logits)
            for j in T.Parallel(4096):
                if start + j < vocabulary and logits[j] > best[j]:
                    best[j], token[j] = logits[j], start + j
        T.reduce_max(best, largest)
        for j in T.Parallel(4096):
            token[j] = token[j] if best[j] == largest[0] else vocabulary
        T.reduce_min(token, first)
        for i in T.Parallel(1):
            Position[i] += count
            Tokens[Position[i]] = first[i]
