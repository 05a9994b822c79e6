"""The settings that Accelerate's launcher was given, and what they make of a run's own.

The launcher passes on only some of them, as variables, and those cannot tell `no` from nothing said. So its command
line and its config file are read again, with Accelerate's own parsers.
"""

import functools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from accel_trainer.config.schema import Config
from accel_trainer.config.tree import flag
from accel_trainer.errors import UsageError
from accel_trainer.runtime.launch import launcher
from accel_trainer.runtime.launch.settings_table import Handling, row_for
from accel_trainer.runtime.sharding.fsdp import Sharding

log = logging.getLogger(__name__)

#: Each value is text, as in a variable: `true`, `2`, `FULL_SHARD`.
Given = Mapping[str, str]

#: The settings that count when they come as variables, which is all that torchrun or a notebook can give.
VARIABLES = {
    "use_cpu": "ACCELERATE_USE_CPU",
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "use_deepspeed": "ACCELERATE_USE_DEEPSPEED",
    "use_megatron_lm": "ACCELERATE_USE_MEGATRON_LM",
    "use_fsdp": "ACCELERATE_USE_FSDP",
    "use_parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
    "fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
    **{
        f"dynamo_{name}": f"ACCELERATE_DYNAMO_{name.upper()}"
        for name in ("backend", "mode", "use_fullgraph", "use_dynamic", "use_regional_compilation")
    },
    **{
        name: name.upper()
        for name in (
            *("fsdp_reshard_after_forward", "fsdp_sharding_strategy", "fsdp_auto_wrap_policy", "fsdp_min_num_params"),
            *("fsdp_activation_checkpointing", "fsdp_activation_checkpointing_offload", "fsdp_offload_params"),
            "fsdp_ignored_modules",
            *(f"parallelism_config_{kind}_size" for kind in ("dp_replicate", "dp_shard", "tp", "cp", "sp")),
        )
    },
}
#: What the launcher puts in variables unasked.
UNASKED = {"mixed_precision": "no", "dynamo_backend": "no", "dynamo_mode": "default"}
#: The launcher puts these before the names in a section of its file, unless they are there already.
SECTION_PREFIXES = {"fsdp_config": "fsdp_", "dynamo_config": "dynamo_", "fp8_config": "fp8_"}
#: Any of these on its command line takes the place of the file's `distributed_type`.
TYPE_FLAGS = {"multi_gpu", "tpu", "use_deepspeed", "use_fsdp", "use_megatron_lm", "cpu"}

YES = ("true", "yes", "y", "t", "on", "1")
NO = ("false", "no", "n", "f", "off", "0", "", "[]")
PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
DISTRIBUTED_TYPES = ("no", "multi_cpu", "multi_gpu", "fsdp")
WRAP_POLICIES = ("transformer_based_wrap", "size_based_wrap", "no_wrap")
DEFAULT_MIN_NUM_PARAMS = 10**8


class Strategy(NamedTuple):
    parallel: str
    reshards: bool = True


#: FSDP1 has names and numbers for them, and FSDP2 a switch.
STRATEGIES = {
    **dict.fromkeys(("full_shard", "1", "true"), Strategy("fsdp")),
    **dict.fromkeys(("shard_grad_op", "2", "false", "no_reshard"), Strategy("fsdp", reshards=False)),
    **dict.fromkeys(("no_shard", "3"), Strategy("ddp")),
    **dict.fromkeys(("hybrid_shard", "4"), Strategy("hsdp")),
    **dict.fromkeys(("hybrid_shard_zero2", "5"), Strategy("hsdp", reshards=False)),
}


# Reading them


def given_settings() -> Given:
    return _from_variables() | _from_the_launcher()


@functools.cache
def _variables_taken_away() -> dict[str, str]:
    """Hide the launcher's variables, or Accelerate and transformers would each set up their own idea of FSDP."""
    names = (VARIABLES["use_fsdp"], VARIABLES["use_parallelism_config"])
    return {name: os.environ.pop(name) for name in names if name in os.environ}


def _from_variables() -> dict[str, str]:
    variables = _variables_taken_away() | dict(os.environ)
    found = {name: variables[variable] for name, variable in VARIABLES.items() if variable in variables}
    return {name: value for name, value in found.items() if value.lower() != UNASKED.get(name)}


@functools.cache
def _from_the_launcher() -> dict[str, str]:
    command = launcher.accelerate_command()
    if command is None:
        return {}
    from accelerate.commands.config import default_config_file
    from accelerate.commands.launch import launch_command_parser

    arguments = launch_command_parser().parse_args(command.arguments)
    typed = {name: getattr(arguments, name) for name in arguments.nondefault if not name.startswith("training_script")}
    in_the_file = {}
    if arguments.config_file is not None:
        in_the_file = _from_a_file(command.folder / arguments.config_file)
    elif Path(default_config_file).is_file() and not arguments.cpu:
        in_the_file = _from_a_file(Path(default_config_file))
    if typed.keys() & TYPE_FLAGS:
        in_the_file.pop("distributed_type", None)
    return {name: str(getattr(value, "value", value)) for name, value in (in_the_file | typed).items()}


def _from_a_file(path: Path) -> dict[str, Any]:
    from accelerate.commands.config.config_args import load_config_from_file

    try:
        file = load_config_from_file(str(path))
    except OSError:
        raise UsageError(f"The launcher's config file {path} is gone. Keep it until the job has ended.") from None
    if file.mixed_precision is False:  # YAML's reading of a bare `no`.
        file.mixed_precision = "no"
    settings: dict[str, Any] = {}
    for each in fields(file):
        value = getattr(file, each.name)
        if isinstance(value, dict):
            prefix = SECTION_PREFIXES.get(each.name, "")
            settings |= {prefix + name.removeprefix(prefix): inner for name, inner in value.items()}
        elif value != each.default:
            settings[each.name] = value
    return {name: value for name, value in settings.items() if value is not None}


# Acting on them


@dataclass(frozen=True)
class Compiling:
    options: dict[str, Any] = field(default_factory=dict)  # For torch.compile.
    by_block: bool = False


class LauncherSettings:
    """Each is honoured, refused here, or named by `log_unused`. A run's own flag comes before the launcher's."""

    def __init__(self, given: Given, config: Config, argv: Sequence[str] = ()) -> None:
        """`argv` is the run's own command line, in which a flag counts even if it names the default."""
        self._given = given
        self._own = config
        self._refuse_unsupported()
        self._asks_for_fsdp = self._is_on("use_fsdp") or self._choice("distributed_type", DISTRIBUTED_TYPES) == "fsdp"
        #: As in Accelerate, FSDP's settings alone do not turn it on.
        self._unused = [name for name in given if name.startswith("fsdp_") and not self._uses_fsdp]
        self._given = {name: value for name, value in given.items() if name not in self._unused}

        self._wishes = self._as_flags()
        defaults = Config()
        typed = {word.partition("=")[0].replace("_", "-").replace("--no-", "--") for word in argv}
        at_their_defaults = [name for name in self._wishes if getattr(config, name) == getattr(defaults, name)]
        left_open = [name for name in at_their_defaults if flag(name) not in typed or getattr(config, name) == "auto"]
        #: The run's settings, with the launcher's for those that were left at their defaults.
        self.config = replace(config, **{name: self._wishes[name] for name in left_open}) if left_open else config

    @property
    def _uses_fsdp(self) -> bool:
        return self._asks_for_fsdp or self._own.parallel != "ddp" or self._own.cpu_offload

    @property
    def accumulation(self) -> int:
        return self._count("gradient_accumulation_steps") or 1

    @property
    def shards(self) -> int | None:
        """How many processes hold one copy of the model, if a mesh was given and no flag overrules it."""
        mesh = self._mesh()
        return None if mesh is None or self.config.parallel != self._wishes["parallel"] else mesh[1]

    def sharding(self) -> Sharding:
        policy = self._choice("fsdp_auto_wrap_policy", WRAP_POLICIES)
        sharding = Sharding(reshards=self._strategy().reshards, offloads=self.config.cpu_offload)
        if policy == "no_wrap":
            return replace(sharding, least_parameters=math.inf)
        if policy == "size_based_wrap":
            least = self._count("fsdp_min_num_params", least=0)
            return replace(sharding, least_parameters=DEFAULT_MIN_NUM_PARAMS if least is None else least)
        names = self._given.get("fsdp_transformer_layer_cls_to_wrap", "")
        return replace(sharding, class_names=tuple(names.replace(",", " ").split()))

    def compiling(self) -> Compiling:
        options: dict[str, Any] = {}
        for option in ("backend", "mode"):
            value = self._given.get(f"dynamo_{option}", "").lower()
            if value not in ("", "no", "default", "inductor"):
                options[option] = value
        if self._is_on("dynamo_use_fullgraph"):
            options["fullgraph"] = True
        if "dynamo_use_dynamic" in self._given:
            options["dynamic"] = self._is_on("dynamo_use_dynamic")
        # The fused loss is outside the blocks, and breaks the graph on purpose.
        return Compiling(options, by_block="fullgraph" in options or self._is_on("dynamo_use_regional_compilation"))

    def honoured(self) -> dict[str, str]:
        rows = {name: row_for(name) for name in self._given}
        return {name: self._given[name] for name, row in rows.items() if row and row.handling is Handling.HONOURED}

    def log_unused(self) -> None:
        rows = {name: row_for(name) for name, value in self._given.items() if value.lower() not in NO}
        logged = [name for name, row in rows.items() if row is not None and row.handling is Handling.LOGGED]
        if logged:
            log.info("These launcher settings cannot change the result, and are not used: %s.", ", ".join(logged))
        if self._unused:
            log.info("FSDP is off, so these launcher settings are not used: %s.", ", ".join(self._unused))
        for name, wish in self._wishes.items():
            if (own := getattr(self.config, name)) != wish:
                log.info("%s %s takes the place of the launcher's %s.", flag(name), own, wish)

    def _refuse_unsupported(self) -> None:
        for name, value in self._given.items():
            row = row_for(name)
            if row is None:
                raise self._refusal(name, "This setting is not known. Check its spelling, or leave it out.")
            off = ("1", *NO) if name.endswith("_size") else NO
            if row.handling is Handling.REFUSED and value.lower() not in off:
                raise self._refusal(name, row.meaning.replace("`", ""))

        started = launcher.world_size()
        for name in ("num_processes", "num_machines"):
            if (self._count(name) or 0) > started:
                raise self._refusal(
                    name,
                    f"It has started only {started}. For several CPU processes use launch/cpu.sh, for several GPUs "
                    f"--multi_gpu, and otherwise give it --{name} {started}.",
                )

    def _as_flags(self) -> dict[str, Any]:
        flags: dict[str, Any] = {}
        if self._is_on("cpu") or self._is_on("use_cpu") or self._given.get("distributed_type") == "MULTI_CPU":
            flags["device"] = "cpu"
        if precision := self._choice("mixed_precision", tuple(PRECISIONS)):
            flags["precision"] = PRECISIONS[precision]
        if threads := self._count("num_cpu_threads_per_process"):
            flags["threads"] = threads
        if backend := self._given.get("dynamo_backend"):
            flags["compile"] = "off" if backend.lower() == "no" else "on"
        if mesh := self._mesh():
            replicas, shards = mesh
            flags["parallel"] = "ddp" if shards == 1 else "fsdp" if replicas == 1 else "hsdp"
        elif self._uses_fsdp and (self._asks_for_fsdp or self._strategy().parallel != "fsdp"):
            flags["parallel"] = self._strategy().parallel
        if self._is_on("fsdp_activation_checkpointing"):
            flags["activation_checkpointing"] = True
        if self._is_on("fsdp_offload_params"):
            flags["cpu_offload"] = True
        return flags

    def _strategy(self) -> Strategy:
        """Of the two settings that give it, the launcher fills the one that was left out with full sharding."""
        names = ("fsdp_reshard_after_forward", "fsdp_sharding_strategy")
        chosen = [STRATEGIES[self._choice(name, tuple(STRATEGIES)) or "true"] for name in names]
        return next((strategy for strategy in chosen if strategy != STRATEGIES["true"]), STRATEGIES["true"])

    def _mesh(self) -> tuple[int, int] | None:
        """The number of copies, and of processes in each."""
        replicas = self._count("parallelism_config_dp_replicate_size") or 1
        shards = self._count("parallelism_config_dp_shard_size") or 1
        if replicas * shards == 1:
            return None
        if replicas * shards != launcher.world_size():
            raise UsageError(
                f"The launcher's parallelism_config_dp_replicate_size {replicas} and parallelism_config_dp_shard_size "
                f"{shards} are for {replicas * shards} processes, and it has started {launcher.world_size()}. Change "
                "them, or --num_processes."
            )
        return replicas, shards

    def _is_on(self, name: str) -> bool:
        value = self._given.get(name, "").lower()
        if value not in (*YES, *NO):
            raise self._refusal(name, "Expected true or false.")
        return value in YES

    def _count(self, name: str, least: int = 1) -> int | None:
        value = self._given.get(name)
        if value is not None and not (value.isdecimal() and int(value) >= least):
            raise self._refusal(name, f"Expected a whole number, {least} or more.")
        return None if value is None else int(value)

    def _choice(self, name: str, choices: tuple[str, ...]) -> str | None:
        value = self._given.get(name)
        if value is not None and value.lower() not in choices:
            shown = [choice.upper() if value.isupper() else choice for choice in choices if not choice.isdigit()]
            raise self._refusal(name, f"That is not supported. Use one of {', '.join(shown)}.")
        return value and value.lower()

    def _refusal(self, name: str, reason: str) -> UsageError:
        return UsageError(f"The launcher was given {name}: {self._given[name]}. {reason}")
