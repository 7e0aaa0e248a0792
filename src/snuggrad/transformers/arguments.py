"""What becomes of each of transformers' options. One that is not listed here is refused if set."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import transformers

from snuggrad.core.errors import InputError

# For each `optim` that is AdamW, the dtype of its moments. "sgd" is the only other one.
STATE_DTYPES = dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "float32")
STATE_DTYPES |= dict.fromkeys(
    ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"), "int8"
)

_HONOURED_TEXT = """
    output_dir per_device_train_batch_size num_train_epochs max_steps gradient_accumulation_steps
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps
    optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm
    average_tokens_across_devices label_smoothing_factor label_names
    bf16 fp16 tf32 full_determinism seed data_seed use_cpu accelerator_config
    logging_strategy logging_steps logging_first_step logging_nan_inf_filter log_on_each_node
    log_level log_level_replica disable_tqdm include_num_input_tokens_seen skip_memory_metrics
    report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
    eval_strategy eval_steps eval_delay eval_on_start per_device_eval_batch_size
    prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps
    include_for_metrics batch_eval_metrics
    save_strategy save_steps save_only_model save_on_each_node save_total_limit
    enable_jit_checkpoint load_best_model_at_end metric_for_best_model greater_is_better
    resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint
    push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
    dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor
    dataloader_persistent_workers dataloader_multiprocessing_context dataloader_in_order
    remove_unused_columns train_sampling_strategy length_column_name
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
    ddp_backend ddp_timeout local_rank do_train do_eval do_predict
"""
HONOURED = frozenset(_HONOURED_TEXT.split())


def _because(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


# These change only speed and memory, in ways that snuggrad decides for itself.
REPLACED = {
    **_because(
        "the planner recomputes what `memory=` requires",
        "gradient_checkpointing gradient_checkpointing_kwargs "
        "activation_checkpointing activation_checkpointing_kwargs",
    ),
    **_because(
        "snuggrad compiles the step", "torch_compile torch_compile_backend torch_compile_mode"
    ),
    **_because("PyTorch holds no memory on the device", "torch_empty_cache_steps"),
}

REFUSED = {
    **_because("the Trainer runs on one device", "fsdp fsdp_config deepspeed parallelism_config"),
    **_because("snuggrad generates its own kernels", "use_liger_kernel liger_kernel_config"),
    **_because("use bf16 or fp16", "bf16_full_eval fp16_full_eval"),
    **_because("the planner makes the given batch fit", "auto_find_batch_size"),
    **_because("it is for optimizers that snuggrad lacks", "optim_target_modules"),
    **_because("its noise depends on a tensor's value in Python", "neftune_noise_alpha"),
    **_because("a step makes no KV cache", "use_cache"),
    **_because("its hooks would not run", "debug"),
    **_because(
        "it is for Seq2SeqTrainer",
        "predict_with_generate generation_max_length generation_num_beams generation_config "
        "sortish_sampler",
    ),
}

CONSTRUCTOR = frozenset(
    {"self", "model", "args", "data_collator", "train_dataset", "eval_dataset", "processing_class"}
    | {"model_init", "compute_loss_func", "compute_metrics", "callbacks", "optimizers"}
    | {"optimizer_cls_and_kwargs", "preprocess_logits_for_metrics"}
)

# Any other method is called as transformers calls it, or is traced into the step.
SEALED = {
    "training_step": "the backward pass is part of the compiled step, so override compute_loss",
    "_clip_grad_norm": "clipping is part of the compiled step",
    "_get_grad_norm": "clipping is part of the compiled step",
    "_run_epoch": "the compiled step depends on transformers' own loop",
    "_inner_training_loop": "the compiled step depends on transformers' own loop",
}
_UNKNOWN = "this version of snuggrad does not know it"


def check_constructor(kind: type, base: type, given: Mapping[str, Any]) -> None:
    """`given` are the arguments for transformers' constructor, and `kind` a subclass of `base`."""
    parameters = inspect.signature(transformers.Trainer.__init__).parameters
    found = [
        f"{name}: {_UNKNOWN}"
        for name in given.keys() - CONSTRUCTOR
        if given[name] is not parameters[name].default
    ]
    for owner in kind.__mro__:
        if owner not in base.__mro__:
            names = sorted(SEALED.keys() & vars(owner).keys())
            found += [f"{owner.__name__}.{name}: {SEALED[name]}" for name in names]
    _refuse(found)


def check(args: Any, device: str) -> list[str]:
    """Raises for the options that cannot be honoured, and gives a note for each replaced one."""
    changed = [name for name in _changed(args) if name not in HONOURED]
    found = [f"{name}: {REFUSED.get(name, _UNKNOWN)}" for name in changed if name not in REPLACED]
    if (optim := name_of(args.optim)) not in (known := [*STATE_DTYPES, "sgd"]):
        found.append(f"optim={optim!r}: choose one of {', '.join(known)}")
    elif args.optim_args and optim != "sgd":
        found.append(f"optim_args: {optim} takes none")
    if args.world_size > 1:
        found.append(f"{args.world_size} processes: the Trainer runs on one device")
    if args.mixed_precision not in ("no", "bf16", "fp16"):
        found.append(f"mixed_precision={args.mixed_precision!r}: use bf16 or fp16")
    if not args.skip_memory_metrics and device != "cpu":
        found.append(
            "skip_memory_metrics=False: it counts PyTorch's memory, so use sg.memory.stats"
        )
    _refuse(found)
    return [f"{name} has no effect: {REPLACED[name]}." for name in changed]


def name_of(choice: Any) -> str:
    return str(getattr(choice, "value", choice))


def _changed(args: Any) -> Iterator[str]:
    """The fields of transformers' own that are set. Those that a script adds are the script's."""
    own = next(x for x in type(args).__mro__ if x.__module__.startswith("transformers."))
    for field in dataclasses.fields(own):
        value, default = getattr(args, field.name), field.default
        if default is dataclasses.MISSING:
            default = field.default_factory() if callable(field.default_factory) else None
        if (value or default) and value != default:
            yield field.name


def _refuse(found: list[str]) -> None:
    if found:
        raise InputError("\n  ".join(["snuggrad's Trainer cannot honour:", *found]))
