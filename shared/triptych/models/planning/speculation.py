"""How much of `--speculative-config` applies to a model. A server starts either way, and notes the rest."""

from triptych.core.settings import Settings
from triptych.core.settings.speculative_config import ngram_config, unused_keys
from triptych.models.family import Family, StreamingTowerSpec


def why_no_drafts(family: Family) -> str | None:
    """Returns the reason that a model cannot verify draft tokens, or None if it can."""
    if family.pooler:
        return "this model generates no tokens"
    if family.kv_cache_layout().state_sizes:
        return "this model's recurrent state cannot take back a rejected token"
    if any(isinstance(tower, StreamingTowerSpec) for tower in family.towers):
        return "each of this model's tokens waits for its own audio"
    return None


def speculation_note(family: Family, settings: Settings) -> str | None:
    """Says what part of the flag has no effect on a model, and why. Returns None if all of it applies."""
    options = settings.speculative_config
    if not options:
        return None
    if not ngram_config(options):
        method = options.get("method") or "a draft model"
        return f"--speculative-config is ignored: the only method here is ngram, not {method}"
    if reason := why_no_drafts(family):
        return f"--speculative-config is ignored: {reason}"
    if keys := unused_keys(options):
        return f"these keys of --speculative-config are ignored: {', '.join(keys)}"
    return None
