"""Checking the options that a client gives a model. None may make the daemon open a path."""

import difflib
import re

from inferd.errors import InvalidArgument
from inferd.types import ModelOptions

_MAX_THREADS = 1024
_MAX_COUNT = 65536
_MAX_ENTRY = 1024
_ASK_THE_ADMINISTRATOR = "; the administrator can set it under [providers] in the config file"
_PATH_WORDS = re.compile(r"(file(name|path)?|(sub)?dir(ectory)?|folder|\w*path|lib(rary)?|dump)s?")
_RESERVED = (
    # These write files, read them or take addresses, under a key that does not say so.
    "ep.context_enable",
    "ep.share_ep_contexts",
    "ep.stop_share_ep_contexts",
    "session.debug_layout_transformation",
    "session.resource_cuda_partitioning_settings",
    "load_config",
    "op_packages",
    "calibration_table",
    "compute_stream",
    "gpu_external_",
    "webgpuInstance",
    "webgpuDevice",
    "dawnProcTable",
    "bytestream",
    "cache_prefix",
    # These have options of their own.
    "device_id",
    "cuda_graph",
    "enableGraphCapture",
    # These are the compiler's to choose.
    "session.load_model_format",
    "session.save_",
    "session.optimized_model_",
)
_SWITCHES = """
    ep.context_embed_mode ep.enable_weightless ep.enable_weightless_ep_context_nodes
    mlas.disable_kleidiai mlas.enable_gemm_fastmath_arm64_bfloat16 mlas.qnbit.force_fp32
    mlas.use_lut_gemm optimization.enable_cast_chain_elimination
    optimization.enable_gelu_approximation session.allow_released_opsets_only
    session.disable_aot_function_inlining session.disable_cpu_ep_fallback
    session.disable_double_qdq_remover session.disable_model_compile session.disable_prepacking
    session.disable_qdq_constant_folding session.disable_quant_qdq
    session.enable_dq_matmulnbits_fusion session.enable_moe_expert_counting
    session.enable_moe_expert_statistics session.enable_quant_qdq_cleanup
    session.enable_saved_runtime_optimizations session.fail_on_suboptimal_compiled_model
    session.force_spinning_stop session.inter_op.allow_spinning session.intra_op.allow_spinning
    session.prepack.enable_parallel session.qdqisint8allowed
    session.record_ep_graph_assignment_info session.set_denormal_as_zero
    session.strict_shape_type_inference session.strict_workspace_verification
    session.use_device_allocator_for_initializers session.use_env_allocators
    session.use_memory_mapped_ort_model session.use_ort_model_bytes_directly
    session.use_ort_model_bytes_for_initializers session.x64quantprecision
"""
_OTHERS = """
    ep.context_node_name_prefix ep.enable_weightless_mode mlas.kleidiai.conv_igemm_max_work
    mlas.nchwc_depthwise_sliding mlas.nchwc_pointwise_conv_max_input_channel_batch
    optimization.constant_folding_max_output_size_in_bytes
    optimization.disable_specified_optimizers optimization.enable_memory_probe_recompute_config
    optimization.memory_optimizer_config optimization.minimal_build_optimizations
    session.dynamic_block_base session.external_data_loader.chunk_bytes
    session.external_data_loader.min_size_bytes session.external_data_loader.pinned_memory_bytes
    session.external_data_loader.threads session.function_expansion_byte_limit
    session.function_expansion_node_limit session.gqa_value_layout
    session.graph_optimizations_loop_level session.inter_op.spin_backoff_max
    session.inter_op.spin_duration_us session.intra_op.spin_backoff_max
    session.intra_op.spin_duration_us session.intra_op_thread_affinities
    session.kernel_dispatch_policy session.layer_assignment_settings session.max_shape_override
    session.moe_expert_counter_alpha session.moe_expert_counter_beta
    session.name_based_layer_assignment session.qdq_matmulnbits_accuracy_level
    session.qdq_matmulnbits_block_size
"""
_IS_SWITCH = dict.fromkeys(_SWITCHES.split(), True) | dict.fromkeys(_OTHERS.split(), False)
_OPEN_ENDED = re.compile(r"ep\.\w+\..+|session\.moe\.offload\..+")
"""Families of keys that providers read themselves, and that cannot be listed here."""
_OWN_OPTIONS = {
    "session.intra_op_num_threads": "threads",
    "session.graph_optimization_level": "optimization",
}


def check_options(options: ModelOptions) -> None:
    if not 0 <= options.threads <= _MAX_THREADS:
        raise InvalidArgument(f"threads must be from 1 to {_MAX_THREADS}, or 0 for one a core")
    for name in ("max_batch", "parallel_runs"):
        if not 0 <= getattr(options, name) <= _MAX_COUNT:
            raise InvalidArgument(f"{name} must be from 1 to {_MAX_COUNT}, or 0 for the default")
    if options.pad_batches and not options.trim_padding:
        raise InvalidArgument("pad_batches works with trim_padding, so give that too")
    for name, size in options.dimensions.items():
        if size < 1:
            raise InvalidArgument(f"dimension {name!r} must be at least 1, not {size}")
    for name, shape in options.warmup_shapes.items():
        if any(size < 0 for size in shape):
            raise InvalidArgument(f"the warm-up shape of {name!r} has a negative size")
    for key, value in options.config.items():
        _check_entry("config entry", key, value)
    for key, value in options.provider_options.items():
        _check_entry("provider option", key, value, _ASK_THE_ADMINISTRATOR)


def check_config_entries(options: ModelOptions) -> None:
    """Refuse a misspelt config entry, which onnxruntime would silently ignore.

    Only a new version is checked: a stored one keeps loading, whatever its entries.
    """
    for key, value in options.config.items():
        if _IS_SWITCH.get(key) and value not in ("0", "1"):
            raise InvalidArgument(f"config entry {key!r} is '0' or '1', not {value!r:.40}")
        if key in _IS_SWITCH or _OPEN_ENDED.fullmatch(key):
            continue
        if key in _OWN_OPTIONS:
            raise InvalidArgument(f"in place of {key!r}, give the option {_OWN_OPTIONS[key]!r}")
        close = difflib.get_close_matches(key, _IS_SWITCH, 1, cutoff=0.8)
        if close or not options.custom_ops:  # A custom library may read keys of its own.
            (nearest,) = close or difflib.get_close_matches(key, _IS_SWITCH, 1, cutoff=0)
            raise InvalidArgument(f"there is no config entry {key!r}; the nearest is {nearest!r}")


def _check_entry(kind: str, key: str, value: str, advice: str = "") -> None:
    if not key or len(key) > _MAX_ENTRY or len(value) > _MAX_ENTRY or "\0" in key + value:
        raise InvalidArgument(
            f"{kind} {key!r:.60} needs a key and a value of up to {_MAX_ENTRY} characters"
        )
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", key)
    names_path = any(_PATH_WORDS.fullmatch(word.lower()) for word in words)
    if names_path or "/" in value or re.search(r"\.so(\.|$)", value):
        raise InvalidArgument(
            f"{kind} {key!r} names a path or writes files, which a client may not ask for{advice}"
        )
    if any(reserved in key for reserved in _RESERVED):
        raise InvalidArgument(f"{kind} {key!r} is not for clients to set: the daemon chooses it")
