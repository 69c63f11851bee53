"""Resolves a model name to a checkpoint folder, downloading from the Hugging Face Hub where needed.

huggingface_hub reads its own environment variables (token, endpoint, offline mode). It is imported inside
functions, so that starting from a local folder does not pay for the import.
"""

import functools
import logging
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

from triptych.checkpoints.checkpoint import Checkpoint, hub_name
from triptych.checkpoints.hub_errors import describe_cause, explain_error
from triptych.checkpoints.safetensors_header import StoredTensor
from triptych.core.errors import StartupError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CONFIG_AND_TOKENIZER_FILES = [
    "*.json",
    "*.jinja",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
]
_OTHER_FOLDERS = "[!0-9]*/*"
"""Matches the files in any subfolder but the numbered ones of sentence-transformers, such as 1_Pooling."""
_PROBE_TIMEOUT_SECONDS = 3


def open_checkpoint(model: str, revision: str | None = None, cache_dir: str | None = None) -> Checkpoint:
    """Opens a local folder without using the network, or downloads all but the weights of a hub model.

    If the hub cannot be used, a cached snapshot is opened even if it lacks files. Reading one of those fails.
    """
    folder = Path(model).expanduser()
    if _is_gguf(model, folder):
        raise StartupError(
            f"{model} is GGUF, which cannot be read; give the model's safetensors checkpoint, "
            "or one in compressed-tensors, GPTQ or AWQ"
        )
    if folder.is_dir():
        checkpoint = Checkpoint(folder.resolve())
    elif folder.exists():
        raise StartupError(f"{model} is a file; give the checkpoint's folder")
    elif model.startswith((".", "/", "~")):
        raise StartupError(f"there is no folder {model}")
    else:
        checkpoint = Checkpoint(_find_snapshot(model, revision, cache_dir), repo_id=model)
        checkpoint.fetch_remote_header = functools.partial(_fetch_remote_header, model, checkpoint.folder)
    # `triptych serve` gives its stages the snapshot as a folder.
    if checkpoint.commit:
        checkpoint.is_in_repository = functools.partial(_is_in_repository, checkpoint.folder)
    return checkpoint


def _is_gguf(model: str, folder: Path) -> bool:
    """Whether a folder has only GGUF weights, or a file or hub name ends as GGUF ones do."""
    if folder.is_dir():
        return any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors"))
    return bool(re.search(r"[-_.]gguf(:\w+)?$", model, re.IGNORECASE))


def is_cached(name: str, cache_dir: str | None = None) -> bool:
    """Returns whether the hub cache has any revision of a model. It does not use the network."""
    from huggingface_hub import constants

    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
    repo_folder = "--".join(["models", *name.split("/")])
    return cache.is_dir() and any(each.name == repo_folder for each in cache.glob("models--*"))


def is_on_hub(name: str) -> bool:
    """Returns whether the hub confirms, at the first try and within a few seconds, that it has a model."""
    from huggingface_hub import errors, model_info

    try:
        model_info(name, timeout=_PROBE_TIMEOUT_SECONDS)
    except Exception as error:  # The client also lets its HTTP library's errors through.
        return isinstance(error, errors.GatedRepoError)
    return True


def _find_snapshot(model: str, revision: str | None, cache_dir: str | None) -> Path:
    """Returns the folder of a hub model, brought up to date if the hub allows, and otherwise as cached."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

    from triptych.checkpoints.hub_retries import is_unreachable, transient_cause, with_retries

    def download() -> Path:
        try:
            snapshot = snapshot_download(
                model,
                revision=revision,
                cache_dir=cache_dir,
                allow_patterns=_CONFIG_AND_TOKENIZER_FILES,
                ignore_patterns=_OTHER_FOLDERS,
            )
        except Exception as error:
            # Waiting for the hub is pointless if it is out of reach, or has nothing to add to the cache.
            cached = transient_cause(error) and _cached_snapshot(model, revision, cache_dir)
            if isinstance(cached, Path) and (is_unreachable(error) or _is_known_complete(cached)):
                return _fall_back_to(cached, model, error)
            raise
        return Path(snapshot)

    _route_library_logs()
    # snapshot_download draws progress bars even when everything is cached, and never closes them.
    no_progress_bars = nullcontext() if are_progress_bars_disabled() else disable_progress_bars()
    try:
        with no_progress_bars:
            return with_retries(download, f"looking up {model}")
    except Exception as error:  # The client also lets its HTTP library's errors through.
        is_unavailable = isinstance(error, errors.LocalEntryNotFoundError) or transient_cause(error)
        if is_unavailable and (cached := _cached_snapshot(model, revision, cache_dir)):
            return _fall_back_to(cached, model, error)
        subject = "its config.json" if is_cached(model, cache_dir) else "it"
        at_revision = f" at the revision {revision}" if revision else ""
        raise StartupError(f"cannot load {model}{at_revision}: {explain_error(error, subject)}") from None


def _cached_snapshot(model: str, revision: str | None, cache_dir: str | None) -> Path | None:
    """Returns the cache's folder for a revision, if it has at least config.json."""
    from huggingface_hub import constants, try_to_load_from_cache

    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    config_file = try_to_load_from_cache(model, "config.json", cache_dir=cache, revision=revision)
    return Path(config_file).parent if isinstance(config_file, str) else None


def _fall_back_to(snapshot: Path, model: str, error: Exception) -> Path:
    """Logs why a cached snapshot is used and what it lacks, and returns it."""
    uncached = _uncached_files(snapshot)
    lacking = f", which lacks {', '.join(uncached)}" if uncached else ""
    logger.warning("using the cached copy of %s%s (%s)", model, lacking, describe_cause(error))
    return snapshot


def _is_known_complete(snapshot: Path) -> bool:
    return bool(_list_repository(snapshot)) and not _uncached_files(snapshot)


def _uncached_files(snapshot: Path) -> list[str]:
    """Returns the config and tokenizer files that the repository is known to have, and a snapshot lacks."""
    absent = [
        name
        for name in _list_repository(snapshot)
        if not fnmatch(name, _OTHER_FOLDERS) and not (snapshot / name).exists()
    ]
    return [name for name in absent if any(fnmatch(name, pattern) for pattern in _CONFIG_AND_TOKENIZER_FILES)]


def _is_in_repository(snapshot: Path, name: str) -> bool:
    """Returns whether the cache has recorded that a snapshot's commit has a file."""
    # Every stage asks for some optional files. Where their names are nowhere in the cache's listing, this
    # spares it the import of the hub client.
    listing = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
    with suppress(OSError):
        if name.isascii() and name.encode() not in listing.read_bytes():
            return False
    return name in _list_repository(snapshot)


def _list_repository(snapshot: Path) -> list[str]:
    """Returns the names of the files in a snapshot's commit, or none if the cache has not recorded them."""
    from huggingface_hub import errors, get_cached_repo_tree

    repo_id = hub_name(snapshot) or ""
    try:
        files = get_cached_repo_tree(repo_id, revision=snapshot.name, cache_dir=snapshot.parents[2])
    except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
        return []
    return [file.path for file in files]


def missing_weight_files(checkpoint: Checkpoint) -> list[str]:
    """Returns the names of the weight files that are still to be downloaded. A local folder has none."""
    missing = [name for name in checkpoint.weight_files if not (checkpoint.folder / name).exists()]
    return missing if checkpoint.repo_id else []


def fetch_weights(checkpoint: Checkpoint) -> None:
    """Downloads a hub checkpoint's missing weight files, showing progress bars."""
    for filename in missing_weight_files(checkpoint):
        from huggingface_hub import hf_hub_download

        repo_id = str(checkpoint.repo_id)
        # A snapshot's folder is <cache_dir>/<repository>/snapshots/<commit>.
        commit = checkpoint.folder.name
        cache_dir = checkpoint.folder.parents[2]
        logger.info("downloading %s of %s", filename, repo_id)
        # Naming the commit keeps a moving branch from mixing versions.
        # The download runs on this thread, so that Ctrl-C stops it.
        download = functools.partial(hf_hub_download, repo_id, filename, revision=commit, cache_dir=cache_dir)
        _fetch(download, repo_id, filename)
        # The downloaded file's own header replaces the one that was fetched from the hub.
        checkpoint.clear_cached_headers()


def _fetch_remote_header(repo_id: str, snapshot: Path, filename: str) -> dict[str, StoredTensor]:
    """Fetches only the header of a safetensors file on the hub. Every tensor's `offset` is left as 0."""
    from huggingface_hub import parse_safetensors_file_metadata

    read_header = functools.partial(
        parse_safetensors_file_metadata, repo_id, filename, revision=snapshot.name
    )
    metadata = _fetch(read_header, repo_id, filename)
    tensors = {}
    for name, entry in metadata.tensors.items():
        start, end = entry.data_offsets
        tensors[name] = StoredTensor(
            file=snapshot / filename,
            name=name,
            dtype=entry.dtype,
            shape=tuple(entry.shape),
            offset=0,
            nbytes=end - start,
        )
    return tensors


def _fetch(call: Callable[[], T], repo_id: str, filename: str) -> T:
    """Runs a call of the hub client for one file, with retries. Any error becomes a `StartupError`."""
    from triptych.checkpoints.hub_retries import with_retries

    try:
        return with_retries(call, f"fetching {filename} of {repo_id}")
    except Exception as error:  # The client also lets its HTTP library's errors through.
        raise StartupError(f"cannot load {repo_id}: {explain_error(error, filename)}") from None


def _route_library_logs() -> None:
    """Sends the hub client's log through this process's handler, which redacts URLs, and not its own."""
    from huggingface_hub.utils import logging as hub_logging

    hub_logging.get_logger().handlers.clear()
    hub_logging.enable_propagation()
