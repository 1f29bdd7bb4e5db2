from serving.engine.scheduler import PROMPT_TOKENS_PER_STEP, Piece, Scheduler


def step(scheduler):
    spans = scheduler.next_step()
    for span in spans:
        if span.yields_token:
            span.generation.accept(ord("x"), end_tokens=[])
    return {span.generation: span.end - span.start for span in spans}


def test_a_request_joins_a_running_batch_at_the_next_step(generation):
    scheduler, first, second = Scheduler(slots=2), generation([1, 2, 3]), generation([4, 5])
    scheduler.waiting.append(first)
    assert step(scheduler) == {first: 3}
    scheduler.waiting.append(second)
    assert step(scheduler) == {first: 1, second: 2}


def test_a_long_prompt_is_read_in_parts_while_others_go_on(generation):
    scheduler, long, short = (
        Scheduler(slots=2),
        generation([1] * (PROMPT_TOKENS_PER_STEP + 9)),
        generation([1]),
    )
    scheduler.waiting.append(short)
    step(scheduler)
    scheduler.waiting.append(long)
    assert step(scheduler) == {short: 1, long: PROMPT_TOKENS_PER_STEP}
    assert step(scheduler) == {short: 1, long: 9}
    assert (len(short.new_tokens), len(long.new_tokens)) == (3, 1)


def test_a_request_that_ends_or_is_abandoned_gives_its_place_to_the_next(generation):
    scheduler, queue = Scheduler(slots=1), [generation([1], 1), generation([1]), generation([1])]
    scheduler.waiting.extend(queue)
    assert step(scheduler) == {queue[0]: 1}
    assert step(scheduler) == {queue[1]: 1}
    queue[1].over = True
    assert step(scheduler) == {queue[2]: 1}


def test_an_end_token_stops_a_generation_and_releases_its_held_text(generation):
    delivered = []
    ending = generation([1], deliver=delivered.append, stop=["ab"])
    for token in (ord("a"), 0):
        ending.accept(token, end_tokens=[0])
    assert delivered == [Piece("a", "stop")]


def test_ignore_eos_writes_on_past_an_end_token(generation):
    endless = generation([1], ignore_eos=True)
    endless.accept(0, end_tokens=[0])
    assert not endless.over
