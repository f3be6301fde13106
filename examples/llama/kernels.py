"""The kernels of a Llama model. Each takes n tokens: all the prompts end to end, and then one
token of each sequence at a time.

Products take float16 and sum in float32, and the residual stream X stays in float32. `Lengths`
counts each sequence's tokens, these included, and is 0 once it has ended. It lives on the device,
so one graph serves every step.
"""

import tilegen
import tilegen.language as T

#: A projection's block makes this many features, of at most this many tokens.
FEATURES, TOKENS = 64, 64
#: The tokens in a page of the cache.
PAGE = 16

batch, pages, capacity = T.dynamic("batch, pages, capacity")


@tilegen.jit
def embed(Tokens, Owners, Starts, Lengths, Pages, Table):
    """Also gives each token's position in its sequence, and its slot in the cache, or else -1."""
    n, vocabulary, hidden = T.const("n, vocabulary, hidden")
    Tokens: T.Tensor((n,), T.int32)
    Owners: T.Tensor((n,), T.int32)
    Starts: T.Tensor((T.dynamic("ends"),), T.int32)
    Lengths: T.Tensor((batch,), T.int32)
    Pages: T.Tensor((batch, pages), T.int32)
    Table: T.Tensor((vocabulary, hidden), T.float16)
    X, Places = T.empty((n, hidden), T.float32), T.empty((n, 2), T.int32)
    with T.Kernel(n) as t:
        T.copy(Table[Tokens[t], :], X[t, :])
        b = Owners[t]
        position = Lengths[b] - (Starts[b + 1] - t)
        slot = Pages[b, position // PAGE] * PAGE + position % PAGE if position >= 0 else -1
        for i in T.Parallel(2):
            Places[t, i] = position if i == 0 else slot
    return X, Places


@tilegen.jit
def rms_norm(X, Rows, Weight, epsilon):
    """Normalises those rows of X."""
    rows, hidden = T.dynamic("rows"), T.const("hidden")
    X: T.Tensor((T.dynamic("n"), hidden), T.float32)
    Rows: T.Tensor((rows,), T.int32)
    Weight: T.Tensor((hidden,), T.float32)
    Y = T.empty((rows, hidden), T.float16)
    with T.Kernel(rows, threads=256) as t:
        x = T.alloc_fragment((T.align_up(hidden, 1024),), T.float32)
        squares = T.alloc_fragment(x.shape, T.float32)
        total = T.alloc_fragment((1,), T.float32)
        T.copy(X[Rows[t], 0], x)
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
def rotary_qkv(X, W, Bias, Angles, Places, K, V):
    """Projects to queries, keys and values, and rotates neighbouring features of the first two.

    Keys and values go to their slots in the cache.
    """
    n, hidden, features, kv_heads, dim = T.const("n, hidden, features, kv_heads, dim")
    X: T.Tensor((n, hidden), T.float16)
    W: T.Tensor((features, hidden), T.float16)
    Bias: T.Tensor((features,), T.float32)
    Angles: T.Tensor((capacity, dim), T.float32)  # A cosine and a sine for each pair.
    Places: T.Tensor((n, 2), T.int32)
    K: T.Tensor((pages, kv_heads, PAGE, dim), T.float16)
    V: T.Tensor((pages, kv_heads, PAGE, dim), T.float16)
    heads = features // dim - 2 * kv_heads
    Q = T.empty((n, heads, dim), T.float16)
    with T.Kernel(T.ceildiv(n, TOKENS), T.ceildiv(features, FEATURES)) as (bx, by):
        y = project(X, W, Bias, bx * TOKENS, by * FEATURES)
        for i, j in T.Parallel(min(n, TOKENS), FEATURES):
            t = bx * TOKENS + i
            head, d = divmod(by * FEATURES + j, dim)
            if t < n:
                # Slot -1 lies outside the cache, so what is stored there is dropped.
                position, (page, row) = Places[t, 0], divmod(Places[t, 1], PAGE)
                cos, sin = Angles[position, d // 2 * 2], Angles[position, d // 2 * 2 + 1]
                rotated = y[i, j] * cos + y[i, j ^ 1] * (sin if j % 2 == 1 else -sin)
                if head < heads:
                    Q[t, head, d] = rotated
                elif head < heads + kv_heads:
                    K[page, head - heads, row, d] = rotated
                else:
                    V[page, head - heads - kv_heads, row, d] = y[i, j]
    return Q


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
    """Y = X @ W.T + Bias; or with `add`, Y += that. A row of X may be cut into heads."""
    n, hidden, features = T.const("n, hidden, features")
    X: T.Tensor(X.shape, T.float16)
    W: T.Tensor((features, hidden), T.float16)
    Bias: T.Tensor((features,), T.float32)
    Y: T.Tensor((n, features), T.float32)
    with T.Kernel(T.ceildiv(n, TOKENS), T.ceildiv(features, FEATURES)) as (bx, by):
        y = project(T.reshape(X, (n, hidden)), W, Bias, bx * TOKENS, by * FEATURES)
        for i, j in T.Parallel(min(n, TOKENS), FEATURES):
            t, feature = bx * TOKENS + i, by * FEATURES + j
            Y[t, feature] = Y[t, feature] + y[i, j] if add else y[i, j]
