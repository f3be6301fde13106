"""TileLang's names that have no meaning here, each with what to write instead.

Such a name can be imported, and can stand in an annotation. Calling it is the error.
"""

from __future__ import annotations

import importlib
import re
from typing import Any, NoReturn

from tilegen.errors import CompileError


class Refused(type):
    """It makes classes, because those serve in annotations, in `isinstance` and as bases."""

    advice: str

    @classmethod
    def make(cls, name: str, advice: str) -> Refused:
        return cls(name, (), {"advice": advice})

    def __call__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        line = importlib.import_module("tilegen.language.tracing.tracer").here()
        raise CompileError(f"tilegen has no {cls.__name__}\n{cls.advice}", line)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)
        return Refused.make(f"{cls.__name__}.{name}", cls.advice)


_OTHER_VENDOR = "tilegen compiles for NVIDIA's GPUs alone, from sm_80. Use the CUDA path."
_PASSES = (
    "tilegen has passes of its own. Use tilegen.compile, and TILEGEN_DUMP_IR=folder to see them."
)
_TUNER = "Give the tile sizes to @tilegen.autotune, which ranks them by a model with no GPU."
_CACHE = "There is one disk cache. Use TILEGEN_CACHE_DIR, disable_cache(), and `tilegen cache`."
_NVCC = "tilegen compiles with NVRTC. Use T.import_source, and read kernel.ptx or kernel.cubin."
_CALL = "Call the kernel itself; kernel.bind(*args) gives its launches."
_LAYOUT = "Write a T.Layout or a T.Fragment with a function, or leave the layout to the compiler."
_MACROS = "Use the classes of tilegen.cuda.intrinsics, or T.gemm(..., emitter=)."

#: Modules, with all that is below them and all their names that do not work.
_MODULES = {
    r"ascend|cpu|metal|rocm|webgpu|contrib\.(bisheng|hip.*|pto.*|cutedsl)": _OTHER_VENDOR,
    r"analysis|ir|instrumentation|autodd|engine|backend|transform|tileop": _PASSES,
    r"cuda\.(backend|codegen|op|pipeline|transform)|utils\.pass_diff.*": _PASSES,
    r"carver\.(analysis|roller|template|utils|arch\.(cuda|cdna|cpu|metal|arch_base))": _TUNER,
    r"cache": _CACHE,
    r"contrib\.(cc|msvc|nvrtc|cuda_include)|libinfo": _NVCC,
    r"jit\.(adapter|diagnostics|exceptions|param)": _CALL,
    r"layout\.(cute|gemm_sp|partial_fragment)": _LAYOUT,
    r"(cuda\.)?intrinsics\.(macro\.|layout\.)?\w*(_sm\d+|wgmma_sp|mma_sp_layout)\w*": _MACROS,
    r"quantize": "Unpack with shifts, masks and T.cast, which become operations on words.",
    r"tools": "Use kernel.explain(), kernel.estimate() and tilegen.layout.picture.draw.",
    r"utils\.sparse": "Use tilegen.sparse.compress and tilegen.sparse.prune.",
}

_IN_LANGUAGE = {
    "Use T.wgmma_gemm or T.tcgen05_gemm, the atoms of their macro classes, or T.ptx.": """
        ptx_wgmma_ss ptx_wgmma_rs ptx_wgmma_sp_ss ptx_wgmma_sp_rs ptx_tcgen05_mma_ss
        ptx_tcgen05_mma_ts ptx_tcgen05_mma_blockscaled_ss initialize_wgmma_descriptor
        initialize_tcgen05_descriptor increase_descriptor_offset alloc_tcgen05_instr_desc
        alloc_tcgen05_instruction_desc compute_gmma_descriptor compute_umma_descriptor
        WGMMADescriptorParams TCGEN05DescriptorParams DescKind""",
    "Use T.gemm, T.gemm_sp or T.gemm_scaled; or T.ptx_mma for one dense instruction.": """
        ptx_mma_sp ptx_mma_block_scale mma_store mma_fill tvm_mma_sync tvm_bmma_sync
        tvm_fill_fragment tvm_load_matrix_sync tvm_store_matrix_sync TensorCoreIntrinEmitterSM120
        WGSparseTensorCoreIntrinEmitter validate_gemm_ab_dtypes is_f8f6f4_family""",
    "Use T.tma_copy, which makes its own descriptor; or pass a T.TensorMap to T.tensor_load.": """
        create_tma_descriptor tma_load tma_load_2sm ptx_cp_async_bulk""",
    "Use T.copy for each row, or a T.Parallel loop over `A[rows[i], j]`.": """
        tma_gather4 tma_gather4_bytes tma_scatter4""",
    "Use T.alloc_barrier, which initialises its barriers, and the T.mbarrier_* functions.": """
        create_barriers ptx_cp_async_barrier ptx_init_barrier_thread_count""",
    "Give the grid one dimension, or use the option PERSISTENT.": """
        clc_get_first_ctaid_y clc_get_first_ctaid_z""",
    "Put the function in T.import_source, and use T.call_extern inside a T.Kernel.": """
        CUDASourceCodeKernel call_kernel call_packed call_cpacked call_packed_lowered
        call_cpacked_lowered tvm_call_packed tvm_call_cpacked tvm_call_packed_lowered
        tvm_call_cpacked_lowered call_llvm_intrin call_llvm_pure_intrin llvm_lookup_intrinsic_id
        Call CallEffectKind""",
    "Use T.alloc_reducer with no layout, and T.finalize_reducer.": """
        PartialFragment Reduce CommReducer ReducerOp ReduceKind""",
    "Use T.PersistentTileScheduler, or T.Persistent.": "BaseTileScheduler",
    "Pass device tensors; host arrays are copied in and out.": "annotate_host_mapped_buffers",
    "Use T.Kernel, and ask with T.get_thread_binding and its relatives.": """
        KernelLaunchFrame WarpSpecializeFrame launch_thread env_thread FrameStack launch_kernel
        kernel_launch_factory is_kernel_launch_factory""",
    "Annotate parameters with T.Tensor; in a kernel use T.alloc_*, T.view or T.make_tensor.": """
        allocate arg buffer buffer_decl buffer_var decl_buffer match_buffer sblock_alloc_buffer Ptr
        BufferProxy BaseTensorProxy TensorProxy StridedTensorProxy FragmentBufferProxy
        SharedBufferProxy LocalBufferProxy handle_add_byte_offset isnullptr""",
    "Write the slice, as in `A[i, a:b]`.": """
        region buffer_region_to_tile_region get_buffer_region_from_load get_extent Range
        ProducerLoad""",
    "Use T.dynamic for a size, T.alloc_var for a variable, and `x = value` for a name.": """
        Var SizeVar var IterVar iter_var Let let has_let_value get_let_value undef""",
    "Write the arithmetic out, in int64 or with T.reinterpret.": """
        q_multiply_shift q_multiply_shift_per_axis""",
    "Use a `while` statement.": "While",
    "That is a part of TVM's schedules or of its host code. Leave it out of the kernel.": """
        axis init where sblock_attr block_name_suffix_context index_map target func_name func_ret
        ret lookup_param tvm_tuple tvm_struct_get tvm_struct_set tvm_stack_alloca
        tvm_stack_make_array tvm_stack_make_shape tvm_throw_last_error TVMBackendAllocWorkspace
        TVMBackendFreeWorkspace anylist_getitem anylist_resetitem anylist_setitem_call_packed
        anylist_setitem_call_cpacked start_profile_intrinsic end_profile_intrinsic
        ignore_loop_partition""",
    "That is a part of TileLang's own front end. Use what docs/language.md lists.": """
        JITFunc Builder AnyDType int_ resolve_torch_storage_dtype EVICTION_POLICY_IDS im2col_impl
        COMMON_MATH_INTRINSICS FAST_MATH_INTRINSICS CUDA_MATH_INTRINSICS cumsum_fragment
        cummax_fragment WSInstr WSOpRef""",
    _OTHER_VENDOR: """
        ptx_mma_sm70 vscale get_active_lane_mask cooperative_tensor_fill cooperative_tensor_load
        cooperative_tensor_store cooperative_tensor_multiply_accumulate ds_read_tr16_b64
        ds_read_tr8_b64 make_filled_simdgroup_matrix simdgroup_load simdgroup_store
        simdgroup_multiply_accumulate""",
}
_ON_HOST = {
    _PASSES: "lower register_cuda_postproc register_cuda_postproc_callback",
    _OTHER_VENDOR: """
        register_hip_postproc register_c_postproc compile_hip compile_ascend CDNA METAL CPU
        normalize_cutedsl_target""",
    _NVCC: """
        compile_cuda get_runtime_library_dirs prepend_dll_search_path runtime_library_dirs dll_dirs
        build_date get_nvcc_subprocess_env get_target_arch_and_code get_target_code_list
        format_target_code_for_gencode default_compile_options get_ptx_from_source
        get_sass_from_source find_cuda_path get_cuda_library_dirs get_nvcc_compiler
        get_nvcc_version toolchain_stamp""",
    _TUNER: """
        CUDA auto_infer_current_arch MatmulTemplate GEMVTemplate ElementwiseTemplate ConvTemplate
        GeneralReductionTemplate FlashAttentionTemplate CompileArgs ProfileArgs CaptureStack
        AutotuneInputsCapture TargetLike ConfigArg UnitItem UnitResult CompileUnit BucketItem""",
    "A tuning record is one JSON file; save the winner with kernel.save.": """
        BEST_CONFIG_PATH FUNCTION_PATH OUT_IDX_PATH LATENCY_PATH DEVICE_KERNEL_PATH HOST_KERNEL_PATH
        EXECUTABLE_PATH KERNEL_LIB_PATH KERNEL_CUBIN_PATH KERNEL_PY_PATH PARAMS_PATH""",
    _CALL: "BaseKernelAdapter ExecutionBackend JITFunc",
    _CACHE: "CacheState",
    _LAYOUT: """
        make_fully_replicated_partial_fragment make_strided_slice try_extract_fractal_layout
        FractalLayoutInfo make_cutlass_metadata_layout cute make_ascend_nz_layout
        make_ascend_compact_nz_layout make_ascend_major_k_layout make_ascend_major_mn_layout
        make_ascend_l0c_layout make_ascend_sf_layout PartialFragment""",
    "A slice has `buffer`, `starts` and `extents`, and T.access_ptr gives its address.": """
        retrive_ptr_from_buffer_region retrieve_ptr retrieve_buffer_and_offset retrieve_offset
        to_tile_region legalize_pairwise_extents side_effect retrieve_func_from_module
        get_prim_func_name bits_product get_buffer_region_from_load""",
    "Time with torch.cuda.Event, or with tilegen.profiler.do_bench.": "Event device",
    "Use pytest.mark.skipif.": "Feature",
    "Time each case with tilegen.profiler.do_bench.": "process_func regression",
}


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: advice for advice, names in table.items() for name in names.split()}


_NAMES = {True: _by_name(_IN_LANGUAGE), False: _by_name(_ON_HOST)}


def of_module(path: str) -> str | None:
    found = (text for key, text in _MODULES.items() if re.fullmatch(rf"({key})(\..+)?", path))
    return next(found, None)


def of_name(path: str, name: str, is_language: bool) -> str | None:
    """The advice for a name of the module at `path`, if it is refused."""
    is_plain = not name.startswith(("pytest", "_pytest", "_ipython", "_repr"))
    return _NAMES[is_language].get(name) or (of_module(path) if is_plain else None)
