from triptych.core.errors import InternalError
from triptych.core.sampling import FinishReason
from triptych.decoder.engine import EngineOutputs
from triptych.decoder.output_batcher import OutputBatcher
from triptych.decoder.scheduling.output import TokenOutput


def messages(interval, num_tokens=9):
    """The tokens of one request, generated a second apart, as they are sent."""
    sent = []
    batcher = OutputBatcher(interval, sent.append)
    batcher.add(EngineOutputs(), now=0)
    for token_id in range(num_tokens):
        finish_reason = FinishReason.LENGTH if token_id == num_tokens - 1 else None
        output = TokenOutput(0, [token_id], token_id == 0, 0, finish_reason)
        batcher.add(EngineOutputs([output]), now=token_id)
    return [[output.token_ids[0] for output in message.outputs] for message in sent[1:]]


def test_tokens_are_batched_but_the_first_and_the_last_never_wait():
    assert messages(3) == [[0], [1, 2, 3], [4, 5, 6], [7, 8]]
    assert messages(0) == [[token_id] for token_id in range(9)]


def test_an_error_or_a_flush_takes_the_pending_tokens_along():
    sent = []
    output = TokenOutput(0, [5], False, 0, None)
    errors = {1: InternalError("no")}
    batcher = OutputBatcher(100, sent.append)
    for step in (
        EngineOutputs(),
        EngineOutputs([output]),
        EngineOutputs(errors=errors),
        EngineOutputs([output]),
    ):
        batcher.add(step, now=0)
    batcher.flush(now=0)
    batcher.flush(now=0)
    assert sent[1:] == [EngineOutputs([output], errors), EngineOutputs([output])]
