"""The tile language, imported as `T`. docs/language.md describes it.

A kernel function's source is rewritten, and then run once with symbolic arguments. Each `T.*` call
adds statements to the trace, which becomes tile IR. A package imports only those above it here.

| Package | Holds |
|---|---|
| `inspection` | Reading Python source and objects, for the rewrite and for `jit`'s reuse |
| `tracing` | The trace in progress, run-time scalars and their arithmetic |
| `constructs` | Launches, buffers, layouts and loops |
| `tiles` | Operations on whole tiles: copy, gemm, reduce |
| `threads` | Thread-level primitives: barriers, shuffles, TMA, inline PTX |
| `rewriting` | Python's own `if`, `for` and assignment, on the device |
| `functions`, `eager` | `@T.prim_func` and `@T.macro`; kernels that are traced at each call |
"""

from tilegen._moved import tilelang_names
from tilegen.language.constructs.allocation import (
    Ref,
    StridedTensor,
    Tensor,
    alloc_barrier,
    alloc_buffer,
    alloc_cluster_barrier,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_tmem,
    alloc_var,
    annotate_safe_value,
    dynamic,
    empty,
    make_tensor,
    reshape,
    view,
)
from tilegen.language.constructs.early_exit import thread_return
from tilegen.language.constructs.kernel import (
    ClusterKernel,
    Kernel,
    disable_warp_group_reg_alloc,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_lane_idx,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_warp_group_idx,
    get_warp_idx,
    hint,
    thread_binding,
    use_swizzle,
    ws,
)
from tilegen.language.constructs.layouts import Fragment, Layout, annotate_layout
from tilegen.language.constructs.loops import (
    Parallel,
    Persistent,
    Pipelined,
    grid,
    parallel_range,
    serial,
    unroll,
    vectorized,
)
from tilegen.language.constructs.tile_scheduler import PersistentTileScheduler
from tilegen.language.eager import const
from tilegen.language.functions import PrimFunc, macro, prim_func
from tilegen.language.threads.async_copies import (
    bulk_commit,
    bulk_copy,
    cp_async_barrier_noinc,
    prefetch_tensor_map,
    ptx_commit_group,
    ptx_cp_async,
    ptx_wait_group,
    tensor_load,
    tensor_store,
    tma_store_wait,
)
from tilegen.language.threads.attributes import attr
from tilegen.language.threads.barriers import (
    fence,
    fence_proxy,
    fence_proxy_async,
    mbarrier_arrive,
    mbarrier_arrive_count,
    mbarrier_arrive_drop,
    mbarrier_arrive_expect_tx,
    mbarrier_complete_tx,
    mbarrier_expect_tx,
    mbarrier_init,
    mbarrier_inval,
    mbarrier_test_wait,
    mbarrier_try_wait,
    mbarrier_wait_parity,
    named_barrier_arrive,
    pdl_sync,
    pdl_trigger,
    sync_grid,
    sync_threads,
)
from tilegen.language.threads.cluster import (
    block_rank_in_cluster,
    clc_get_first_ctaid_x,
    clc_is_canceled,
    clc_try_cancel_multicast,
    cluster_arrive,
    cluster_load,
    cluster_store,
    cluster_sync,
    cluster_wait,
)
from tilegen.language.threads.descriptors import (
    Surface,
    TensorMap,
    Texture,
    surface_load,
    surface_store,
    tex,
)
from tilegen.language.threads.extern import (
    access_ptr,
    address_of,
    call_extern,
    dp4a,
    evaluate,
    import_source,
)
from tilegen.language.threads.inline_ptx import ptx, ptx_in, ptx_inout, ptx_out
from tilegen.language.threads.ptx_atomics import atom, red
from tilegen.language.threads.random import (
    random_bits,
    random_normal,
    random_uniform,
    rng_init,
    rng_rand,
    rng_rand_float,
)
from tilegen.language.threads.tensor_cores import (
    alloc_wgmma_desc,
    dec_max_nreg,
    inc_max_nreg,
    set_max_nreg,
    tcgen05_cp_warpx4,
    tcgen05_mma_arrive,
    tcgen05_sf_warp_transpose,
    wait_wgmma,
)
from tilegen.language.threads.tile_loads import async_copy
from tilegen.language.threads.warp import (
    all_sync,
    any_sync,
    ballot_sync,
    elect_sync,
    ldmatrix,
    match_all_sync,
    match_any_sync,
    redux,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    stmatrix,
    sync_warp,
    tvm_warp_shuffle,
    uniform_sync,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from tilegen.language.threads.warp_mma import ptx_ldmatrix, ptx_mma
from tilegen.language.tiles.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_and,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from tilegen.language.tiles.copies import clear, copy, fill, im2col, tma_copy, transpose
from tilegen.language.tiles.debugging import assume, device_assert, device_print
from tilegen.language.tiles.gemm import (
    GemmWarpPolicy,
    gemm,
    gemm_scaled,
    gemm_sp,
    mma_gemm_blockscaled,
    tcgen05_gemm,
    tcgen05_gemm_blockscaled,
    tcgen05_gemm_sp,
    wgmma_gemm,
    wgmma_gemm_sp,
)
from tilegen.language.tiles.reducers import (
    alloc_reducer,
    comm_reducer,
    finalize_reducer,
    reducer_init,
    reducer_update,
    tvm_thread_allreduce,
)
from tilegen.language.tiles.reductions import (
    cummax,
    cumsum,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from tilegen.language.tiles.sorting import argmax, argmin, sort, topk
from tilegen.language.tracing.scalars import (
    And,
    Cast,
    Not,
    Or,
    absolute,
    acos,
    acosh,
    align_up,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    ceildiv,
    clamp,
    clz,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    exp10,
    expm1,
    floor,
    floordiv,
    floormod,
    fma,
    fmod,
    hypot,
    if_then_else,
    index_to_coordinates,
    infinity,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    max_value,
    maximum,
    min_value,
    minimum,
    nearbyint,
    popcount,
    raised,
    reinterpret,
    rounded,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from tilegen.language.tracing.values import Value, dtype
from tilegen.language.tracing.vectors import Broadcast, Ramp, Shuffle

Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
symbolic = dynamic
alloc_tcgen05_smem_desc = alloc_wgmma_desc
warpgroup_wait = wait_wgmma
c2d_im2col = im2col
print = device_print
call_pure_extern = call_extern
barrier_arrive = mbarrier_arrive
barrier_wait = mbarrier_wait_parity
no_set_max_nreg = disable_warp_group_reg_alloc
get_warp_idx_sync = get_warp_idx
annotate_consumer_reg_alloc = hint
annotate_producer_reg_dealloc = hint
annotate_l2_hit_ratio = hint
annotate_min_blocks_per_sm = hint
annotate_restrict_buffers = hint
PrimExpr = Value
parallel = parallel_range
Serial = serial
Unroll = unroll
Vectorized = vectorized
abs = absolute
cdiv = ceildiv
Select = if_then_else
max = Max = maximum
Min = min = minimum
pow = raised
round = rounded

bool = dtype("bool")
int4 = dtype("int4")
int8 = dtype("int8")
int16 = dtype("int16")
int32 = dtype("int32")
int64 = dtype("int64")
uint4 = dtype("uint4")
uint8 = dtype("uint8")
uint16 = dtype("uint16")
uint32 = dtype("uint32")
uint64 = dtype("uint64")
float16 = dtype("float16")
bfloat16 = dtype("bfloat16")
float32 = dtype("float32")
float64 = dtype("float64")
float8_e4m3fn = dtype("float8_e4m3fn")
float8_e5m2 = dtype("float8_e5m2")
float8_e8m0fnu = dtype("float8_e8m0fnu")
float6_e2m3fn = dtype("float6_e2m3fn")
float6_e3m2fn = dtype("float6_e3m2fn")
float4_e2m1fn = dtype("float4_e2m1fn")
half = dtype("half")
float = dtype("float")
double = dtype("double")
short = dtype("short")
int = dtype("int")
uint = dtype("uint")
long = dtype("long")
tfloat32 = dtype("tfloat32")
float8_e4m3 = dtype("float8_e4m3")
float4_e2m1_unpacked = dtype("float4_e2m1_unpacked")
ptr = dtype("ptr")
handle = dtype("handle")
# Programs list AMD's types among others. A buffer or a value of them is refused.
float8_e4m3fnuz = str.__new__(dtype, "float8_e4m3fnuz")
float8_e5m2fnuz = str.__new__(dtype, "float8_e5m2fnuz")

#: Vector types such as `float32x4`, and the spellings that only TileLang's programs need.
__getattr__ = tilelang_names("language")

# fmt: off
__all__ = [  # noqa: RUF022
    "And", "Buffer", "Cast", "ClusterKernel", "Fragment", "FragmentBuffer", "GemmWarpPolicy",
    "Kernel", "Layout", "LocalBuffer", "Max", "Min", "Not", "Or", "Parallel", "Persistent",
    "PersistentTileScheduler", "Pipelined", "PrimExpr", "PrimFunc", "Ref", "Select", "Serial",
    "SharedBuffer", "StridedTensor", "Surface", "Tensor", "TensorMap", "Texture", "Unroll",
    "Vectorized", "abs", "access_ptr", "acos", "address_of", "align_up", "all_sync",
    "alloc_barrier", "alloc_buffer", "alloc_cluster_barrier", "alloc_fragment", "alloc_global",
    "alloc_local", "alloc_reducer", "alloc_shared", "alloc_tmem", "alloc_var",
    "alloc_tcgen05_smem_desc", "alloc_wgmma_desc", "warpgroup_wait",
    "annotate_consumer_reg_alloc", "annotate_l2_hit_ratio", "annotate_layout",
    "annotate_min_blocks_per_sm", "annotate_producer_reg_dealloc", "annotate_restrict_buffers",
    "any_sync", "asin", "assume", "atan", "atan2", "atom", "atomic_add", "atomic_addx2",
    "atomic_addx4", "atomic_and", "atomic_load", "atomic_max", "atomic_min", "atomic_or",
    "atomic_store", "atomic_xor", "attr", "ballot_sync", "barrier_arrive", "barrier_wait",
    "bfloat16", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "block_rank_in_cluster",
    "bool", "bulk_commit", "bulk_copy", "c2d_im2col", "call_extern", "call_pure_extern", "cast",
    "cdiv", "ceil", "ceildiv", "clamp", "clc_get_first_ctaid_x", "clc_is_canceled",
    "clc_try_cancel_multicast", "clear", "cluster_arrive", "cluster_load", "cluster_store",
    "cluster_sync", "cluster_wait", "clz", "comm_reducer", "const", "copy", "copysign", "cos",
    "cosh", "cp_async_barrier_noinc", "cummax", "cumsum", "dec_max_nreg", "device_assert",
    "disable_warp_group_reg_alloc", "double", "dp4a", "dtype", "dynamic", "elect_sync", "empty",
    "erf", "evaluate", "exp", "exp10", "exp2", "fence", "fence_proxy", "fence_proxy_async", "fill",
    "finalize_reducer", "float", "float16", "float32", "float4_e2m1_unpacked", "float4_e2m1fn",
    "float64", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3", "float8_e4m3fn", "float8_e5m2",
    "float8_e8m0fnu", "floor", "floordiv", "floormod", "fma", "fmod", "gemm", "gemm_scaled",
    "gemm_sp", "get_block_binding", "get_block_bindings", "get_block_extent", "get_lane_idx",
    "get_thread_binding", "get_thread_bindings", "get_thread_extent", "get_warp_group_idx",
    "get_warp_idx", "get_warp_idx_sync", "grid", "half", "handle", "if_then_else", "im2col",
    "import_source", "inc_max_nreg", "index_to_coordinates", "infinity", "int", "int16", "int32",
    "int4", "int64", "int8", "isfinite", "isinf", "isnan", "ldmatrix", "log", "log10", "log1p",
    "log2", "long", "macro", "make_tensor", "match_any_sync", "max", "max_value", "mbarrier_arrive",
    "mbarrier_arrive_count", "mbarrier_arrive_drop", "mbarrier_arrive_expect_tx",
    "mbarrier_complete_tx", "mbarrier_expect_tx", "mbarrier_init", "mbarrier_inval",
    "mbarrier_test_wait", "mbarrier_try_wait", "mbarrier_wait_parity", "min", "min_value",
    "mma_gemm_blockscaled", "named_barrier_arrive", "nearbyint", "no_set_max_nreg", "parallel",
    "pdl_sync", "pdl_trigger", "popcount", "pow", "prefetch_tensor_map", "prim_func", "print",
    "ptr", "ptx", "ptx_commit_group", "ptx_cp_async", "ptx_in", "ptx_inout", "ptx_ldmatrix",
    "ptx_mma", "ptx_out", "ptx_wait_group", "red", "reduce", "reduce_absmax", "reduce_abssum",
    "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_max", "reduce_min", "reduce_sum",
    "reducer_init", "reducer_update", "redux", "reinterpret", "reshape", "round", "rsqrt", "serial",
    "set_max_nreg", "shfl_down", "shfl_sync", "shfl_up", "shfl_xor", "shift_left", "shift_right",
    "short", "sigmoid", "sin", "sinh", "sqrt", "stmatrix", "surface_load", "surface_store",
    "symbolic", "sync_grid", "sync_threads", "sync_warp", "tan", "tanh", "tcgen05_cp_warpx4",
    "tcgen05_gemm", "tcgen05_gemm_blockscaled", "tcgen05_mma_arrive", "tcgen05_sf_warp_transpose",
    "tensor_load", "tensor_store", "tex", "tfloat32", "thread_binding", "tma_copy",
    "tma_store_wait", "transpose", "trunc", "truncdiv", "truncmod", "tvm_thread_allreduce",
    "tvm_warp_shuffle", "uint", "uint16", "uint32", "uint4", "uint64", "uint8", "uniform_sync",
    "unroll", "use_swizzle", "vectorized", "view", "wait_wgmma", "warp_reduce_bitand",
    "warp_reduce_bitor", "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum", "wgmma_gemm",
    "wgmma_gemm_sp", "ws",
    "Broadcast", "Ramp", "Shuffle", "acosh", "annotate_safe_value", "argmax", "argmin", "asinh",
    "async_copy", "atanh", "expm1", "hypot", "match_all_sync", "random_bits", "random_normal",
    "random_uniform", "rng_init", "rng_rand", "rng_rand_float", "sort", "tcgen05_gemm_sp",
    "thread_return", "topk",
]
# fmt: on
