from support import chaos


def test_no_good_request_fails_or_differs_while_stages_are_killed_and_paused(tiny_idefics3, tiny_voxtral):
    figures = chaos.run(tiny_idefics3, tiny_voxtral, None, count=100, interval=1.5)
    assert (figures["failures"], figures["tracebacks"]) == ([], 0)
    assert figures["kills"] and figures["pauses"] and figures["failovers"]
