"""The commands."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from triptych.cli import ask, bench, transcribe
from triptych.cli.config_file import Values, read_config
from triptych.cli.flags import VARIABLE_PREFIX, SettingsCommand, given, options_for
from triptych.core.errors import StartupError
from triptych.core.settings import DECODER, ENCODER, GATEWAY, SERVE, TOKENIZER, Settings
from triptych.telemetry.logs import start_logging

_SERVICES = {
    GATEWAY: "Run the OpenAI-compatible gateway alone.",
    TOKENIZER: "Run a model's tokenizer alone: the public gRPC API.",
    ENCODER: "Run a model's encoder alone.",
    DECODER: "Run a model's decoder alone.",
}


@click.group(
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda token: token.replace("_", "-"),
        "max_content_width": 110,
    }
)
@click.version_option(package_name="triptych")
def main() -> None:
    """An inference server for vision-language and speech models."""
    # Kubernetes gives every pod a TRIPTYCH_PORT=tcp://... for a Service that is named triptych.
    for name, value in list(os.environ.items()):
        if name.startswith(VARIABLE_PREFIX) and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]


def _for_models(name: str) -> Callable[[Callable[[Settings, list[Settings]], None]], click.Command]:
    """A command that takes the models and flags of `serve`."""

    def decorate(run: Callable[[Settings, list[Settings]], None]) -> click.Command:
        @main.command(name, cls=SettingsCommand, params=options_for(SERVE), help=run.__doc__)
        @click.argument("model", nargs=-1)
        @click.option("--model", "flagged", multiple=True, hidden=True)
        @click.option(
            "--config",
            type=click.Path(dir_okay=False, path_type=Path),
            envvar=f"{VARIABLE_PREFIX}CONFIG",
            help="A YAML file of settings, for all models or for one.",
        )
        def command(
            model: tuple[str, ...], flagged: tuple[str, ...], config: Path | None, **flags: Any
        ) -> None:
            try:
                server, models = gather_settings(model + flagged, config, given(flags))
                start_logging(name, server.log_level, server.log_format)
                run(server, models)
            except StartupError as error:
                sys.exit(f"error: {error}")

        return command

    return decorate


@_for_models(SERVE)
def serve(server: Settings, models: list[Settings]) -> None:
    """Serve each MODEL, a hub name or a folder, behind one gateway."""
    from triptych.cli.launcher import launch

    launch(server, models)


@_for_models("check")
def check(server: Settings, models: list[Settings]) -> None:
    """Say whether each MODEL would load, and in how much memory, without downloading its weights."""
    from triptych.cli.check import check

    check(models)


def gather_settings(
    names: tuple[str, ...], config: Path | None, flags: Values
) -> tuple[Settings, list[Settings]]:
    """A model's own entry in the file comes first, then flags and variables, then the top of the file."""
    shared, entries = read_config(config) if config else ({}, [])
    server = Settings(**shared | flags)
    listed = {entry["model"] for entry in entries}
    entries += [{"model": name} for name in names if name not in listed]
    if not entries:
        raise StartupError("name a model, such as: triptych serve HuggingFaceTB/SmolVLM-256M-Instruct")
    models = [replace(server, **entry) for entry in entries]
    for name, count in Counter(name for model in models for name in set(model.model_names)).items():
        if count > 1:
            raise StartupError(f"{count} models are named {name}; give each a served-model-name in --config")
    return server, models


def _add_service(service: str, description: str) -> None:
    def run(**flags: Any) -> None:
        from triptych.cli.one_service import run_service

        run_service(service, Settings(**given(flags)))

    model = [] if service == GATEWAY else [click.Argument(["model"])]
    main.add_command(
        SettingsCommand(service, callback=run, params=[*model, *options_for(service)], help=description)
    )


for _service, _description in _SERVICES.items():
    _add_service(_service, _description)
main.add_command(bench.bench)
main.add_command(ask.ask)
main.add_command(transcribe.transcribe)
