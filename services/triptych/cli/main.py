"""The `triptych` command group. The docstring of each command is its `--help` text."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from triptych.cli import ask, bench, chat, embed, transcribe
from triptych.cli.ambiguity import check_keys, check_other_values
from triptych.cli.command_line import RedactingGroup, SettingsCommand, parsed_arguments, where_the_model_goes
from triptych.cli.config_file import SettingValues, read_config
from triptych.cli.connection import CONCURRENCY
from triptych.cli.flags import ENV_PREFIX, check_api_key_env_vars, drop_unset, options_for
from triptych.core.errors import StartupError
from triptych.core.redaction import redact
from triptych.core.settings import DECLARATIONS, DECODER, ENCODER, GATEWAY, SERVE, TOKENIZER, Settings
from triptych.core.sizes import parse_size
from triptych.kernels.cuda.devices import Device
from triptych.models.planning.machine import Machine, parse_gpu
from triptych.telemetry.logs import start_logging

_ModelsCallback = Callable[..., None]
"""The body of a command. It takes the server-wide settings, each model's settings and its own options."""
_CHECK_OPTIONS = (
    click.Option(["--memory"], type=parse_size, metavar="SIZE", help="Plan for so much main memory."),
    click.Option(
        ["--gpu"], type=parse_gpu, metavar="CARD", help="Plan for such GPUs, as in H100, L4 or 24GiB."
    ),
)
_BATCH_OPTIONS = (
    click.Option(
        ["--input-file", "-i"], type=click.File("rb"), required=True, help="Requests, as JSON Lines."
    ),
    click.Option(
        ["--output-file", "-o"],
        type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
        required=True,
        help="Results, as JSON Lines. A run goes on from what this file holds.",
    ),
    click.Option(["--base-url"], metavar="URL", help="A running server. By default, `triptych serve` here."),
    click.Option(
        ["--max-concurrency"], type=CONCURRENCY, default=128, show_default=True, help="Requests at once."
    ),
)


@click.group(
    cls=RedactingGroup,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda token: token.replace("_", "-"),
        "max_content_width": 110,
    },
)
@click.version_option(package_name="triptych")
def main() -> None:
    """An inference server for vision-language and speech models."""
    # If a Service is named triptych, Kubernetes sets TRIPTYCH_PORT=tcp://... in every pod. It is no setting.
    for name, value in list(os.environ.items()):
        if name.startswith(ENV_PREFIX) and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]


def _models_command(
    name: str, options: Sequence[click.Option] = (), *, needs_model: bool = True
) -> Callable[[_ModelsCallback], click.Command]:
    """Returns a decorator that registers a command with the models, `--config` and flags of `serve`."""

    def decorator(callback: _ModelsCallback) -> click.Command:
        @main.command(
            name, cls=SettingsCommand, params=[*options, *options_for(SERVE)], help=callback.__doc__
        )
        @click.argument("model", nargs=-1)
        @click.option("--model", "model_flags", multiple=True, hidden=True)
        @click.option(
            "--config",
            type=click.Path(dir_okay=False, path_type=Path),
            envvar=f"{ENV_PREFIX}CONFIG",
            help="A YAML file of settings, for all models or for one.",
        )
        def command(
            model: tuple[str, ...], model_flags: tuple[str, ...], config: Path | None, **flags: Any
        ) -> None:
            own_values = {str(option.name): flags.pop(str(option.name)) for option in options}
            try:
                server, models = _merge_settings(model + model_flags, config, drop_unset(flags), needs_model)
                start_logging(name, server.log_level, server.log_format)
                check_other_values(parsed_arguments(), server, [each.model for each in models])
                callback(server, models, **own_values)
            except StartupError as error:
                sys.exit(f"error: {redact(str(error))}")

        return command

    return decorator


def _merge_settings(
    model_names: tuple[str, ...], config_path: Path | None, flags: SettingValues, needs_model: bool = True
) -> tuple[Settings, list[Settings]]:
    """Combines the command line with the config file into the server's settings and each model's.

    A model's own entry in the file has the highest priority, then flags and environment variables, and then
    the file's top level.
    """
    top_level, model_entries = read_config(config_path) if config_path else ({}, [])
    server = Settings(**(top_level | flags))
    # This comes before any message that quotes a model, which may be a key.
    check_keys(parsed_arguments(), server, takes_models=True)
    check_api_key_env_vars(server)

    names_in_file = {entry["model"] for entry in model_entries}
    model_entries += [{"model": name} for name in model_names if name not in names_in_file]
    if needs_model and not model_entries:
        example = "triptych serve HuggingFaceTB/SmolVLM-256M-Instruct"
        advice = where_the_model_goes(parsed_arguments())
        raise StartupError(f"name a model, such as: {example}\n  {advice}".rstrip())
    models = [replace(server, **entry) for entry in model_entries]

    served_names: Counter[str] = Counter()
    for model in models:
        served_names.update(set(model.model_names))
    for name, count in served_names.items():
        if count > 1:
            raise StartupError(f"{count} models are named {name}; give each a served-model-name in --config")
    return server, models


@_models_command(SERVE)
def serve(server: Settings, models: list[Settings]) -> None:
    """Serve each MODEL, a hub name or a folder, behind one gateway."""
    from triptych.cli.launcher import launch

    launch(server, models)


@_models_command("check", _CHECK_OPTIONS)
def check(server: Settings, models: list[Settings], memory: int | None, gpu: Device | None) -> None:
    """Say whether each MODEL would load, and in how much memory, without downloading its weights."""
    from triptych.cli.check import check

    check(models, Machine(memory, gpu))


@_models_command("run-batch", _BATCH_OPTIONS, needs_model=False)
def run_batch(server: Settings, models: list[Settings], **options: Any) -> None:
    """Run a file of requests in OpenAI's batch format, on a running server or on one started for MODEL."""
    from triptych.cli.run_batch import run_batch

    run_batch(server, models, **options)


def _service_command(service: str, help: str) -> click.Command:
    """Builds the command that runs one service by itself, as a Kubernetes pod does."""

    def callback(**flags: Any) -> None:
        from triptych.cli.service_runner import run_service

        settings = Settings(**drop_unset(flags))
        if service in DECLARATIONS["api_key"].commands:
            try:
                check_keys(parsed_arguments(), settings, takes_models=service != GATEWAY)
                check_api_key_env_vars(settings)
            except StartupError as error:
                sys.exit(f"error: {error}")
        run_service(service, settings)

    arguments = [] if service == GATEWAY else [click.Argument(["model"])]
    return SettingsCommand(service, callback=callback, params=[*arguments, *options_for(service)], help=help)


main.add_command(_service_command(GATEWAY, help="Run the OpenAI-compatible gateway alone."))
main.add_command(_service_command(TOKENIZER, help="Run a model's tokenizer alone: the public gRPC API."))
main.add_command(_service_command(ENCODER, help="Run a model's encoder alone."))
main.add_command(_service_command(DECODER, help="Run a model's decoder alone."))
main.add_command(bench.bench)
main.add_command(ask.ask)
main.add_command(chat.chat)
main.add_command(embed.embed)
main.add_command(transcribe.transcribe)
