"""From a model's name to its folder. The hub client reads its own variables: token, endpoint, offline."""

from pathlib import Path

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """Downloads the small files only. A folder is used as it is, without the network."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return Checkpoint(folder.resolve())
    if folder.exists():
        raise StartupError(f"{model} is a file; give the checkpoint's folder")
    if model.startswith((".", "/", "~")):
        raise StartupError(f"there is no folder {model}")
    return Checkpoint(_download(model, revision, _SMALL_FILES))


def fetch_weights(model: str, checkpoint: Checkpoint) -> None:
    """Downloads the weights that a hub model lacks, showing progress."""
    complete = all((checkpoint.folder / name).exists() for name in checkpoint.weight_files)
    if not complete and not Path(model).expanduser().is_dir():
        # By commit, so that a branch that has just moved cannot mix two versions.
        _download(model, checkpoint.folder.name, checkpoint.weight_files)


def _download(model: str, revision: str | None, files: list[str]) -> Path:
    # Imported here so that a start from a folder does not pay for the client.
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files, ignore_patterns="*/*"))
    except errors.HFValidationError:
        problem = "it is neither a folder nor a hub name such as owner/model"
    except errors.GatedRepoError:
        problem = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"it has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        problem = "no such folder or hub model; check the name, or set HF_TOKEN if it is private"
    except errors.LocalEntryNotFoundError as error:
        cause = str(error.__cause__ or "HF_HUB_OFFLINE is set").strip().splitlines()[0]
        problem = f"it is not a folder or in the local cache, and the hub did not give it ({cause})"
    except Exception as error:  # The client passes on its HTTP library's errors too.
        problem = f"the download failed ({' '.join(str(error).split())})"
    raise StartupError(f"cannot load {model}: {problem}")
