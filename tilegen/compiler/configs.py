"""`pass_configs`: TileLang's switches and our own, turned into the compiler's options."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from numbers import Integral
from typing import Any

from tilegen.errors import CompileError
from tilegen.passes.options import Options


class PassConfigKey(StrEnum):
    ENABLE_TF32 = "tilegen.enable_tf32"
    DISABLED_EMITTERS = "tilegen.disabled_emitters"
    PERSISTENT = "tilegen.persistent"
    PANEL = "tilegen.panel"
    CLUSTER = "tilegen.cluster"
    PING_PONG = "tilegen.ping_pong"
    OVERLAP = "tilegen.overlap"
    SCHEDULE_RANK = "tilegen.schedule_rank"
    STAGED_STORES = "tilegen.staged_stores"
    SPLIT_MASKS = "tilegen.split_masks"
    SPLIT_K = "tilegen.split_k"
    STREAM_K = "tilegen.stream_k"
    PROMOTE = "tilegen.promote"
    POLYNOMIALS = "tilegen.polynomials"
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    #: Refused, since passes over TileLang's IR cannot run here.
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"

    # These steer parts of TileLang that tilegen does not have. None changes a valid result.
    ARITH_Z3_RLIMIT = "arith.z3_rlimit"
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_NOALIAS = "tirx.noalias"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_CPU_PARALLEL = "tl.cpu_parallel"
    TL_CPU_PARALLEL_MIN_TRIP = "tl.cpu_parallel_min_trip"
    TL_CUDA_COMPILER = "tl.cuda_compiler"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = (
        "propagate_knowns_to_simplify_expressions"
    )
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"


#: The option that a switch sets, and its value when the switch is on.
_SWITCHES = {
    PassConfigKey.ENABLE_TF32: ("tf32", True),
    PassConfigKey.TL_ENABLE_FAST_MATH: ("fast_math", True),
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: ("warp_roles", False),
    PassConfigKey.TL_DISABLE_TMA_LOWER: ("tma", False),
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: ("barriers", False),
    PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE: ("shared_reuse", False),
}
_ON_OR_OFF = (range(2), "True or False")
#: The keys that set the option of their own name, with the values that each takes.
_SCHEDULE = {
    PassConfigKey.PERSISTENT: _ON_OR_OFF,
    PassConfigKey.PANEL: (range(2**31), "a width of 0 or more"),
    PassConfigKey.CLUSTER: (range(1, 3), "1 or 2"),
    PassConfigKey.PING_PONG: _ON_OR_OFF,
    PassConfigKey.OVERLAP: _ON_OR_OFF,
    PassConfigKey.SCHEDULE_RANK: (range(2**31), "a rank of 0 or more"),
    PassConfigKey.STAGED_STORES: _ON_OR_OFF,
    PassConfigKey.SPLIT_MASKS: _ON_OR_OFF,
    PassConfigKey.STREAM_K: _ON_OR_OFF,
    PassConfigKey.PROMOTE: _ON_OR_OFF,
    PassConfigKey.POLYNOMIALS: _ON_OR_OFF,
    PassConfigKey.SPLIT_K: (range(1, 2**31), "a count of 1 or more"),
}
_FAST_MATH_FLAGS = ("--use_fast_math", "-use_fast_math")
#: Flags of nvcc's that NVRTC would reject, and that ask for what it does anyway.
_NEEDLESS_FLAGS = ("-O", "-W", "--expt-", "-U__CUDA_NO_", "--ptxas-options=-v", "-DENABLE_BF16")


def _key(spelling: object) -> PassConfigKey:
    known = {str(key): key for key in PassConfigKey}
    # Earlier releases of TileLang began these with "tir.".
    known |= {name.replace("tirx.", "tir."): key for name, key in known.items()}
    if str(spelling) not in known:
        near = difflib.get_close_matches(str(spelling).lower(), known, 1)
        remedy = f"Did you mean {near[0]!r}?" if near else "Use a member of tilegen.PassConfigKey."
        raise CompileError(f"unknown pass_configs key {spelling!r}\n{remedy}")
    return known[str(spelling)]


def _words(value: object, what: str) -> list[str]:
    items = [value] if isinstance(value, str) else value or []
    if not isinstance(items, Sequence | set) or not all(isinstance(item, str) for item in items):
        raise CompileError(f"{what} is {value!r}\nPass a string or a list of strings.")
    return [word for item in items for word in item.split()]


def _schedule_choice(key: PassConfigKey, value: Any) -> int | None:
    if value is None:
        return None
    legal, remedy = _SCHEDULE[key]
    is_switch = _SCHEDULE[key] is _ON_OR_OFF
    is_number = isinstance(value, Integral) and (is_switch or not isinstance(value, bool))
    if not is_number or int(value) not in legal:
        raise CompileError(
            f"pass_configs[{str(key)!r}] is {value!r}\n"
            f"Use {remedy}, or None to leave the choice to the compiler."
        )
    return bool(value) if is_switch else int(value)


def options_from(pass_configs: Mapping[Any, Any] | None, compile_flags: object = None) -> Options:
    if pass_configs is not None and not isinstance(pass_configs, Mapping):
        raise CompileError(f"pass_configs is {pass_configs!r}\nPass a dict of keys and values.")
    configs = {_key(key): value for key, value in (pass_configs or {}).items()}
    if configs.get(PassConfigKey.TIR_ADD_LOWER_PASS):
        raise CompileError(
            f"pass_configs[{str(PassConfigKey.TIR_ADD_LOWER_PASS)!r}] adds passes over TileLang's "
            "IR, which tilegen cannot run\nWrite what they do in the kernel, and leave the key out."
        )
    fields: dict[str, Any] = {
        key.name.lower(): _schedule_choice(key, configs.get(key)) for key in _SCHEDULE
    }
    for key in configs.keys() & {*_SWITCHES, PassConfigKey.TL_DISABLE_WGMMA}:
        if configs[key] not in (True, False):
            raise CompileError(
                f"pass_configs[{str(key)!r}] is {configs[key]!r}\nUse True or False."
            )
        if configs[key] and key in _SWITCHES:
            fields.update([_SWITCHES[key]])
    disabled = _words(configs.get(PassConfigKey.DISABLED_EMITTERS), "the list of disabled emitters")
    disabled += ["wgmma"] if configs.get(PassConfigKey.TL_DISABLE_WGMMA) else []
    flags = _words(compile_flags, "compile_flags")
    flags += _words(configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS), "the list of device flags")
    if configs.get(PassConfigKey.TL_DISABLE_FAST_MATH):
        fields["fast_math"] = False
    if any(flag in _FAST_MATH_FLAGS for flag in flags):
        fields["fast_math"] = True
    # TileLang's own headers serve the code that it generates.
    flags = re.sub(r"(-include|--pre-include)[ =]tl_templates/\S+", "", " ".join(flags)).split()
    kept = [flag for flag in flags if not flag.startswith(_FAST_MATH_FLAGS + _NEEDLESS_FLAGS)]
    emitters = tuple(sorted(set(disabled)))
    return Options(**fields, disabled_emitters=emitters, nvrtc_flags=tuple(kept))


def with_functions_own(options: Options, asked: Mapping[str, Any] | None) -> Options:
    """`options`, with what a function's body asks for wherever the caller has chosen nothing."""
    if not asked:
        return options
    own, plain = options_from(asked.get("pass_configs"), asked.get("compile_flags")), Options()
    chosen = {name: value for name, value in vars(options).items() if value != getattr(plain, name)}
    if not set(own.nvrtc_flags) <= set(options.nvrtc_flags):
        chosen["nvrtc_flags"] = own.nvrtc_flags + options.nvrtc_flags
    return replace(own, **chosen)
