"""Turns the hub client's errors into messages for the operator, without any credentials."""

import re

from triptych.core.redaction import REDACTED, redact


def explain_error(error: Exception, subject: str) -> str:
    """Says what went wrong in the hub client, and what to do. `subject` is what was being fetched."""
    from huggingface_hub import errors

    from triptych.checkpoints.hub_retries import transient_cause

    if isinstance(error, errors.HFValidationError):
        return "it is neither a folder nor a hub name such as owner/model"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "there is no such revision"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such folder or hub model; check the name, or set HF_TOKEN if it is private"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "its weights are not on the hub in the safetensors format"
    is_offline = isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled)
    if is_offline or transient_cause(error):
        advice = "check the name and the network"
        return f"{subject} is not cached, and the hub did not give it; {advice} ({describe_cause(error)})"
    return f"the download failed ({describe_cause(error)})"


def describe_cause(error: Exception) -> str:
    """Returns the cause of an error of the hub client on one line, without the token or any password."""
    from huggingface_hub import constants, get_token

    if constants.is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    text = str(cause) or type(cause).__name__
    # An HTTP library quotes a header that it cannot send.
    text = re.sub(r"Bearer .*", f"Bearer {REDACTED}", text)
    if token := get_token():
        text = text.replace(token, REDACTED)
    return redact(" ".join(text.split()))
