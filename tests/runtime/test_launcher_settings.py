"""What Accelerate is told is honoured, refused by name, or logged."""

import dataclasses
import inspect
import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
import yaml
from accelerate.commands.config import cluster
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser
from harness import BIN, assert_same_tensors, cli, free_port, series, toy, weights
from test_launchers import TOY, finish, resolved

from accel_trainer import Config, UsageError
from accel_trainer.runtime.launch import launcher
from accel_trainer.runtime.launch import settings as launcher_settings
from accel_trainer.runtime.launch.settings import LauncherSettings, given_settings
from accel_trainer.runtime.launch.settings_table import TABLE, Handling, row_for
from accel_trainer.runtime.sharding.fsdp import Sharding

FSDP = {"distributed_type": "FSDP", "num_processes": 4}


def accelerates_own_names():
    flags = {action.dest for action in launch_command_parser()._actions}
    in_the_file = {field.name for field in dataclasses.fields(ClusterConfig) if not field.name.endswith("_config")}
    questionnaire = inspect.getsource(cluster)
    asked = set(re.findall(r'(?:fsdp|deepspeed|mpirun)_config\["(\w+)"\]', questionnaire))
    for section in ("dynamo", "megatron_lm", "parallelism"):
        prefix = "parallelism_config" if section == "parallelism" else section
        asked |= {f"{prefix}_{name}" for name in re.findall(rf'{section}_config\[prefix \+ "(\w+)"\]', questionnaire)}
    return (flags | in_the_file | asked) - {"help", "training_script", "training_script_args"}


def test_the_table_has_every_setting_of_accelerates():
    names = accelerates_own_names()
    assert {"fsdp_offload_params", "parallelism_config_tp_size", "dynamo_use_dynamic", "use_cpu"} <= names
    assert sorted(name for name in names if row_for(name) is None) == []
    assert row_for("fsdp_something_new") is None


def test_each_honoured_setting_is_read_by_the_code():
    source = inspect.getsource(LauncherSettings)
    honoured = [name for row in TABLE if row.handling is Handling.HONOURED for name in row.names.split()]
    built_in_the_code = {"dynamo_mode", "use_parallelism_config"}  # The second only says that sizes are given.
    assert {name for name in honoured if f'"{name}"' not in source} == built_in_the_code


@pytest.fixture
def launched_with(monkeypatch):
    """As if by a launcher with this file and these flags, on four processes."""

    def launch(file, flags="", processes=4, **own):
        Path("launcher.yaml").write_text(yaml.safe_dump({"distributed_type": "MULTI_GPU"} | file))
        command = launcher.Command(["--config_file", "launcher.yaml", *flags.split(), "script.py", "--cpu"], Path.cwd())
        monkeypatch.setattr(launcher, "accelerate_command", lambda: command)
        monkeypatch.setenv("WORLD_SIZE", str(processes))
        monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
        launcher_settings._from_the_launcher.cache_clear()
        return LauncherSettings(given_settings(), Config(**own))

    yield launch
    launcher_settings._from_the_launcher.cache_clear()


def fsdp(**settings):
    return FSDP | {"fsdp_config": {f"fsdp_{name}": value for name, value in settings.items()}}


def mesh(**sizes):
    return fsdp(version=2) | {"parallelism_config": {f"parallelism_config_{k}_size": v for k, v in sizes.items()}}


@pytest.mark.parametrize(
    ("file", "flags", "expected"),
    [
        ({}, "", {}),
        ({"mixed_precision": "no"}, "", {"precision": "fp32"}),
        ({"mixed_precision": False}, "", {"precision": "fp32"}),  # YAML's reading of a bare `no`.
        ({"mixed_precision": "bf16"}, "--mixed-precision=fp16", {"precision": "fp16"}),
        ({"use_cpu": True}, "", {"device": "cpu"}),
        ({}, "--num_cpu_threads_per_process 3", {"threads": 3}),
        ({"dynamo_config": {"dynamo_backend": "INDUCTOR"}}, "", {"compile": "on"}),
        ({}, "--dynamo_backend no", {"compile": "off"}),
        (fsdp(version=1, sharding_strategy="HYBRID_SHARD"), "", {"parallel": "hsdp"}),
        (fsdp(reshard_after_forward="NO_SHARD"), "", {}),
        (fsdp(offload_params=True), "", {"parallel": "fsdp", "cpu_offload": True}),
        (fsdp(offload_params=True), "--fsdp_offload_params false", {"parallel": "fsdp"}),
        (fsdp(offload_params=True), "--multi_gpu", {}),
        (fsdp(activation_checkpointing=True), "", {"parallel": "fsdp", "activation_checkpointing": True}),
        (mesh(dp_replicate=4, tp=1), "", {}),
    ],
)
def test_settings_become_flags(launched_with, file, flags, expected):
    assert launched_with(file, flags).config == Config(**expected)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (fsdp(reshard_after_forward=False), Sharding(reshards=False)),
        (fsdp(sharding_strategy=2), Sharding(reshards=False)),
        (fsdp(auto_wrap_policy="NO_WRAP"), Sharding(least_parameters=math.inf)),
        (fsdp(auto_wrap_policy="SIZE_BASED_WRAP", min_num_params=50), Sharding(least_parameters=50)),
        (fsdp(transformer_layer_cls_to_wrap="A, B"), Sharding(class_names=("A", "B"))),
    ],
)
def test_settings_say_how_to_shard(launched_with, file, expected):
    assert launched_with(file).sharding() == expected


@pytest.mark.parametrize(
    ("file", "flags", "name"),
    [
        (mesh(dp_shard=2, tp=2), "", "parallelism_config_tp_size"),
        (mesh(dp_shard=2, cp=2), "", "parallelism_config_cp_size"),
        (mesh(dp_shard=2), "", "are for 2 processes"),
        ({"distributed_type": "MEGATRON_LM"}, "", "MEGATRON_LM"),
        ({"distributed_type": "DEEPSPEED"}, "", "DEEPSPEED"),
        ({}, "--use_deepspeed", "use_deepspeed"),
        ({"mixed_precision": "fp8"}, "", "fp8"),
        ({}, "--gradient_clipping 0.5", "--optim.clip"),
        ({"distributed_type": "MULTI_CPU", "num_processes": 8}, "", "launch/cpu.sh"),
        (fsdp(ofload_params=True), "", "fsdp_ofload_params"),
        (fsdp(offload_params="maybe"), "", "fsdp_offload_params"),
        (fsdp(sharding_strategy="HALF"), "", "fsdp_sharding_strategy"),
        (fsdp(activation_checkpointing_offload=True), "", "fsdp_activation_checkpointing_offload"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(launched_with, file, flags, name):
    with pytest.raises(UsageError, match=name):
        launched_with(file, flags)


def test_what_is_not_used_is_logged(launched_with, caplog, monkeypatch):
    monkeypatch.setattr(launcher_settings.log, "handlers", [caplog.handler])
    caplog.set_level("INFO", launcher_settings.log.name)
    file = fsdp(state_dict_type="FULL_STATE_DICT") | {"mixed_precision": "no", "downcast_bf16": "no"}
    settings = launched_with(file, precision="bf16")
    settings.log_unused()
    assert settings.config.precision == "bf16"
    assert set(caplog.messages) == {
        "These launcher settings cannot change the result, and are not used: fsdp_state_dict_type.",
        "--precision bf16 takes the place of the launcher's fp32.",
    }


def accelerate_with(file, *flags):
    Path("launcher.yaml").write_text(yaml.safe_dump(file))
    return [BIN / "accelerate", "launch", "--config_file", "launcher.yaml", "--main_process_port", free_port(), *flags]


def test_a_real_launcher_hands_over_its_file_and_the_users_own_threads(run, reference, tmp_path):
    file = mesh(dp_replicate=1, dp_shard=2) | {"num_processes": 2, "mixed_precision": "no"}
    file["fsdp_config"] |= {"fsdp_activation_checkpointing": True, "fsdp_state_dict_type": "SHARDED_STATE_DICT"}
    flags = ["--model.blocks", "2", "--precision", "auto"]
    code, output = finish([*accelerate_with(file), TOY, *flags, "--out", run], tmp_path / "log", OMP_NUM_THREADS="3")
    assert code == 0 and "not used: fsdp_state_dict_type, fsdp_version" in (run / "train.log").read_text(), output
    found = [resolved(run)[key] for key in ("precision", "shards", "activation_checkpointing", "threads")]
    assert found == ["fp32", 2, True, 3]
    toy(reference, "--model.blocks 2")
    assert_same_tensors(weights(run), weights(reference), 1e-4)


def test_the_users_own_single_thread_is_kept_and_multi_cpu_is_refused(run, tmp_path):
    code, output = finish([BIN / "accelerate", "launch", TOY, "--out", run], tmp_path / "log", OMP_NUM_THREADS="1")
    assert code == 0 and resolved(run)["threads"] == 1, output
    file = {"distributed_type": "MULTI_CPU", "use_cpu": True, "num_processes": 2}
    code, output = finish([*accelerate_with(file), TOY, "--out", "other"], tmp_path / "log")
    assert code == 1 and "launch/cpu.sh" in output and not Path("other").exists()


def print_how_it_is_sharded():
    """The shape of the mesh, and for each block whether it is a group of its own and stays gathered after a pass."""
    from accel_trainer.loop.step import Step

    forward_backward = Step.forward_backward

    def printing(step, *arguments):
        net = step.model
        seen = {"mesh": list(net.last.weight.device_mesh.shape)}

        def after_the_blocks(*unused):
            seen["blocks"] = [
                [hasattr(each, "unshard"), type(each.weight) is torch.nn.Parameter] for each in net.blocks
            ]

        with net.last.register_forward_pre_hook(after_the_blocks):
            measurement = forward_backward(step, *arguments)
        if os.environ["RANK"] == "0":
            Path("seen.json").write_text(json.dumps(seen))  # The last stands, which comes after a validation.
        return measurement

    Step.forward_backward = printing


@pytest.mark.parametrize(
    ("variables", "shape", "block"),
    [
        ({"FSDP_RESHARD_AFTER_FORWARD": "false"}, [2], [True, True]),
        ({"FSDP_AUTO_WRAP_POLICY": "SIZE_BASED_WRAP", "FSDP_MIN_NUM_PARAMS": 1000}, [2], [False, True]),
        ({"PARALLELISM_CONFIG_DP_REPLICATE_SIZE": 2, "PARALLELISM_CONFIG_DP_SHARD_SIZE": 2}, [2, 2], [True, False]),
    ],
)
def test_sharding_is_as_asked_and_changes_no_result(run, reference, variables, shape, block):
    flags = "--model.blocks 1 --duration 4"
    toy(reference, flags)
    variables = variables | {"ACCELERATE_USE_FSDP": "true"}
    toy(run, flags, processes=math.prod(shape), env=variables, before=print_how_it_is_sharded)
    assert json.loads(Path("seen.json").read_text()) == {"mesh": shape, "blocks": [block]}
    assert series(run, "train/loss") == pytest.approx(series(reference, "train/loss"), abs=1e-5)


def test_a_class_that_the_model_lacks_and_a_task_that_cannot_be_sharded_are_refused(run):
    variables = {"ACCELERATE_USE_FSDP": "true", "FSDP_TRANSFORMER_CLS_TO_WRAP": "LlamaDecoderLayer"}
    toy(run, processes=2, env=variables, ok=False).refused("fsdp_transformer_layer_cls_to_wrap", "LlamaDecoderLayer")
    toy(run, processes=2, env=variables | {"FSDP_TRANSFORMER_CLS_TO_WRAP": "Linear"}, ok=False).refused("single layer")
    cli("traffic --loss.weight-penalty 0.1 --out", run, env=variables, ok=False).refused("--loss.weight-penalty")


def test_a_flag_that_names_its_default_still_comes_before_the_launchers_setting():
    given = {"use_fsdp": "true", "fsdp_offload_params": "true", "fsdp_activation_checkpointing": "true"}
    config = LauncherSettings(given, Config(), ["lm", "--parallel", "ddp", "--no-cpu-offload"]).config
    assert (config.parallel, config.cpu_offload, config.activation_checkpointing) == ("ddp", False, True)


def print_what_is_compiled():
    torch.compile = lambda model, **options: print("compiled", sorted(options.items())) or model


@pytest.mark.parametrize(("fullgraph", "times"), [("False", 1), ("True", 2)])
def test_the_compilers_options_reach_the_model_or_each_block(run, fullgraph, times):
    given = {"BACKEND": "EAGER", "MODE": "max-autotune", "USE_DYNAMIC": "True", "USE_FULLGRAPH": fullgraph}
    variables = {f"ACCELERATE_DYNAMO_{name}": value for name, value in given.items()}
    output = toy(run, "--model.blocks 2 --duration 1", env=variables, before=print_what_is_compiled).stdout
    options = {"backend": "eager", "dynamic": True, "mode": "max-autotune"} | (
        {"fullgraph": True} if times == 2 else {}
    )
    assert output.count(f"compiled {sorted(options.items())}") == times
