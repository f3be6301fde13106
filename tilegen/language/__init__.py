"""The tile language, imported as `T`. docs/language.md describes it."""

from tilegen.language.allocation import (
    Ref,
    StridedTensor,
    Tensor,
    alloc_barrier,
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_tmem,
    alloc_var,
    dynamic,
    empty,
    make_tensor,
    reshape,
    view,
)
from tilegen.language.copies import clear, copy, fill, im2col, tma_copy, transpose
from tilegen.language.debugging import assume, device_assert, device_print
from tilegen.language.dtypes import dtype
from tilegen.language.eager import const
from tilegen.language.functions import PrimFunc, macro, prim_func
from tilegen.language.kernel import (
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
from tilegen.language.layouts import Fragment, Layout, annotate_layout
from tilegen.language.loops import Parallel, Persistent, Pipelined, grid, serial, unroll, vectorized
from tilegen.language.matmul import (
    GemmWarpPolicy,
    gemm,
    gemm_scaled,
    tcgen05_gemm,
    tcgen05_gemm_blockscaled,
    wgmma_gemm,
)
from tilegen.language.reductions import (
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
from tilegen.language.scalars import (
    And,
    Cast,
    Not,
    Or,
    absolute,
    acos,
    align_up,
    asin,
    atan,
    atan2,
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
    floor,
    floordiv,
    floormod,
    fma,
    fmod,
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

Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
alloc_cluster_barrier = alloc_barrier
symbolic = dynamic
c2d_im2col = im2col
print = device_print
no_set_max_nreg = disable_warp_group_reg_alloc
get_warp_idx_sync = get_warp_idx
annotate_consumer_reg_alloc = hint
annotate_producer_reg_dealloc = hint
annotate_l2_hit_ratio = hint
annotate_min_blocks_per_sm = hint
annotate_restrict_buffers = hint
Serial = serial
Unroll = unroll
Vectorized = vectorized
abs = absolute
cdiv = ceildiv
Select = if_then_else
max = maximum
min = minimum
pow = raised
round = rounded

bool = dtype("bool")
int8 = dtype("int8")
int16 = dtype("int16")
int32 = dtype("int32")
int64 = dtype("int64")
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

# fmt: off
__all__ = [  # noqa: RUF022
    "And", "Buffer", "Cast", "ClusterKernel", "Fragment", "FragmentBuffer", "GemmWarpPolicy",
    "Kernel", "Layout", "LocalBuffer", "Not", "Or", "Parallel", "Persistent", "Pipelined",
    "PrimFunc", "Ref", "Select", "Serial", "SharedBuffer", "StridedTensor", "Tensor", "Unroll",
    "Vectorized", "abs", "acos", "align_up", "alloc_barrier", "alloc_buffer",
    "alloc_cluster_barrier", "alloc_fragment", "alloc_global", "alloc_local", "alloc_shared",
    "alloc_tmem", "alloc_var", "annotate_consumer_reg_alloc", "annotate_l2_hit_ratio",
    "annotate_layout", "annotate_min_blocks_per_sm", "annotate_producer_reg_dealloc",
    "annotate_restrict_buffers", "asin", "assume", "atan", "atan2", "bfloat16", "bitwise_and",
    "bitwise_not", "bitwise_or", "bitwise_xor", "bool", "c2d_im2col", "cast", "cdiv", "ceil",
    "ceildiv", "clamp", "clear", "clz", "const", "copy", "copysign", "cos", "cosh", "cummax",
    "cumsum", "device_assert", "disable_warp_group_reg_alloc", "double", "dtype", "dynamic",
    "empty", "erf", "exp", "exp10", "exp2", "fill", "float", "float16", "float32",
    "float4_e2m1_unpacked", "float4_e2m1fn", "float64", "float6_e2m3fn", "float6_e3m2fn",
    "float8_e4m3", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "floor", "floordiv",
    "floormod", "fma", "fmod", "gemm", "gemm_scaled", "get_block_binding", "get_block_bindings",
    "get_block_extent", "get_lane_idx", "get_thread_binding", "get_thread_bindings",
    "get_thread_extent", "get_warp_group_idx", "get_warp_idx", "get_warp_idx_sync", "grid", "half",
    "handle", "if_then_else", "im2col", "index_to_coordinates", "infinity", "int", "int16", "int32",
    "int64", "int8", "isfinite", "isinf", "isnan", "log", "log10", "log1p", "log2", "long", "macro",
    "make_tensor", "max", "max_value", "min", "min_value", "nearbyint", "no_set_max_nreg",
    "popcount", "pow", "prim_func", "print", "ptr", "reduce", "reduce_absmax", "reduce_abssum",
    "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_max", "reduce_min", "reduce_sum",
    "reinterpret", "reshape", "round", "rsqrt", "serial", "shift_left", "shift_right", "short",
    "sigmoid", "sin", "sinh", "sqrt", "symbolic", "tan", "tanh", "tcgen05_gemm",
    "tcgen05_gemm_blockscaled", "tfloat32", "thread_binding", "tma_copy", "transpose", "trunc",
    "truncdiv", "truncmod", "uint", "uint16", "uint32", "uint64", "uint8", "unroll", "use_swizzle",
    "vectorized", "view", "wgmma_gemm", "ws",
]
# fmt: on
