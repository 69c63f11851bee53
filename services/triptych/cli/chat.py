"""`triptych chat`: holds a conversation with a running server's model."""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from triptych.cli import output_files, terminal
from triptych.cli.attachments import attachment_kind, detail_option, read_attachment
from triptych.cli.bulk.inputs import check_line, printable
from triptych.cli.connection import EXISTING_FILE, connection_options
from triptych.core.limits import MAX_INT32

if TYPE_CHECKING:
    from triptych.cli.discovery import Target
    from triptych.client import Client

_HELP = """\
/attach FILE...  adds pictures, videos, PDFs or recordings to the next message
/retry           answers the last message again
/new             starts a new conversation
/exit            ends, as Ctrl-D does. Ctrl-C stops an answer
A line that ends in \\ goes on in the next, and // begins a message with a slash."""
_NOUNS = {"image": "pictures", "video": "videos", "audio": "recordings", "file": "documents"}


@click.command()
@click.argument("files", type=EXISTING_FILE, nargs=-1)
@detail_option
@click.option("--system", help="An instruction that comes before the conversation.")
@click.option("--max-tokens", type=click.IntRange(1, MAX_INT32), help="The most tokens in an answer.")
@click.option("--temperature", type=float, default=0.0, show_default=True, help="Higher is more random.")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the conversation in this file, as JSON.",
)
@connection_options
def chat(
    files: tuple[Path, ...],
    detail: Literal["auto", "low"],
    system: str | None,
    max_tokens: int | None,
    temperature: float,
    output: Path | None,
    address: str | None,
    model: str | None,
    **client_kwargs: Any,
) -> None:
    """Hold a conversation with a running server. FILES are attached to the first message.

    Each line that is typed or piped in is a message. /help lists the commands.
    """
    from triptych.cli.discovery import find_model
    from triptych.client import Client

    if output:
        output_files.check_output_path(output, files)
    needed = {"generate", *map(attachment_kind, files)}
    target = find_model(needed.issubset, address, model, client_kwargs)
    if "generate" not in target.capabilities:
        raise click.ClickException(f"{target.names[0]} does not hold conversations")
    has_failed = False
    with Client(target.address, **target.client_kwargs) as client:
        sampling = {"max_tokens": max_tokens, "temperature": temperature}
        conversation = _Conversation(client, target, system, detail, sampling)
        conversation.attach(files)
        if sys.stdin.isatty():
            click.echo(f"Talking to {printable(target.names[0])}. /help lists the commands.", err=True)
        for line in _read_lines():
            if line in ("/exit", "/quit", "/bye"):
                break
            try:
                conversation.handle(line)
            except click.ClickException as error:
                has_failed = True
                error.show()
            if output:
                output_files.write_output(output, output_files.to_json_text(conversation.to_json()))
    if has_failed and not sys.stdin.isatty():
        raise SystemExit(1)


def _read_lines() -> Iterator[str]:
    """Yields each message or command until the input ends. Ctrl-C drops what is being typed."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        # The import gives `input` line editing and a history.
        with suppress(ImportError):
            import readline  # noqa: F401
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if is_typed else "").strip("\ufeff\r")
        except EOFError:
            break
        except KeyboardInterrupt:
            if not is_typed:
                raise
            click.echo("\n/exit or Ctrl-D ends the conversation.", err=True)
            lines = []
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines).strip()
            lines = []
    if lines:
        yield "\n".join(lines).strip()


@dataclass
class _Turn:
    """A message of the user's, and its answer."""

    question: str = ""
    attachments: list[tuple[Path, Any]] = field(default_factory=list)
    """Each file's path and its proto."""
    answer: str = ""
    reasoning: str = ""

    def sent_question(self) -> dict[str, Any]:
        """Returns the user's message with its attachments, for the server."""
        parts = [part for _, part in self.attachments]
        return {"role": "user", "content": [*parts, self.question]}

    def saved_question(self) -> dict[str, Any]:
        """Returns the user's message with the paths of its attachments, for `--output`."""
        files = [str(path) for path, _ in self.attachments]
        return {"role": "user", "content": self.question, "files": files}


@dataclass
class _Conversation:
    """The turns so far, and the commands that change them."""

    client: "Client"
    target: "Target"
    system: str | None
    detail: Literal["auto", "low"]
    sampling: dict[str, Any]
    turns: list[_Turn] = field(default_factory=list)
    next_turn: _Turn = field(default_factory=_Turn)
    failed_turn: _Turn | None = None
    """The last message, if it got no answer. It is not in `turns`, where it would fail every later one."""
    earlier_conversations: list[list[dict[str, Any]]] = field(default_factory=list)
    """The messages of those that /new has ended, for `--output`."""

    def handle(self, line: str) -> None:
        """Runs a command, or answers a message."""
        command, _, argument = line.partition(" ")
        try:
            check_line(line)
            paths = (
                [Path(word).expanduser() for word in shlex.split(argument)] if command == "/attach" else []
            )
        except (ValueError, RuntimeError) as error:
            raise click.ClickException(str(error)) from None
        if paths:
            self.attach(paths)
        elif command == "/retry":
            if not (self.failed_turn or self.turns):
                raise click.ClickException("there is no message to answer again")
            if self.failed_turn:
                self._answer(self.failed_turn, self.turns)
            else:
                *earlier_turns, last = self.turns
                self._answer(_Turn(last.question, last.attachments), earlier_turns)
        elif command == "/new":
            if self.turns:
                self.earlier_conversations.append(self._saved_messages())
            self.turns.clear()
            self.next_turn = _Turn()
            self.failed_turn = None
        elif line.startswith("/") and not line.startswith("//"):
            click.echo(_HELP, err=True)
        elif line:
            turn = _Turn(line.removeprefix("/"), self.next_turn.attachments)
            self.next_turn = _Turn()
            self.failed_turn = turn
            self._answer(turn, self.turns)

    def attach(self, paths: Sequence[Path]) -> None:
        """Adds files to the next message: all of them or, after an error, none."""
        self.next_turn.attachments += [(path, self._read(path)) for path in paths]
        if paths:
            names = ", ".join(printable(path.name) for path, _ in self.next_turn.attachments)
            click.echo(f"Attached to the next message: {names}", err=True)

    def to_json(self) -> dict[str, Any]:
        saved = {"model": self.target.names[0], "messages": self._saved_messages()}
        return saved | {"earlier_conversations": self.earlier_conversations}

    def _saved_messages(self) -> list[dict[str, Any]]:
        return self._messages(self.turns, _Turn.saved_question)

    def _read(self, path: Path) -> Any:
        kind = attachment_kind(path)
        if kind not in self.target.capabilities:
            raise click.ClickException(f"{self.target.names[0]} does not take {_NOUNS[kind]}")
        try:
            return read_attachment(kind, path, detail=self.detail)
        except OSError as error:
            raise click.ClickException(f"cannot read {printable(path)}: {error.strerror}") from None

    def _messages(
        self, turns: list[_Turn], user_message: Callable[[_Turn], dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Returns any system message, and each turn's question and answer."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        for turn in turns:
            answer = {"role": "assistant", "content": turn.answer.strip(), "reasoning": turn.reasoning}
            messages += [user_message(turn), answer]
        return messages

    def _answer(self, turn: _Turn, earlier_turns: list[_Turn]) -> None:
        """Prints and keeps the answer, or as much of it as comes before Ctrl-C."""
        from triptych.cli.discovery import one_line_errors

        turn.answer = ""
        turn.reasoning = ""
        *messages, _empty_answer = self._messages([*earlier_turns, turn], _Turn.sent_question)
        stream = self.client.generate(messages, **self.sampling)
        try:
            with one_line_errors(self.target.address), closing(stream):
                for delta in terminal.print_answer(
                    terminal.with_spinner(stream, has_media=bool(turn.attachments))
                ):
                    turn.answer += delta.text
                    turn.reasoning += delta.reasoning
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            click.echo("\nStopped.", err=True)
            if not turn.answer:
                return
        self.turns = [*earlier_turns, turn]
        self.failed_turn = None
