"""What routers see of each replica. They broadcast it, and the replica's keeper judges."""

from msgspec import Struct


class LatencySample(Struct, array_like=True, gc=False):
    """One answer, as a measure of its replica's speed."""

    seconds: float
    prompt_tokens: int
    written_tokens: int
    company: int


class HealthSignal(Struct, omit_defaults=True):
    """One router's, of one replica, since it last spoke."""

    fleet_id: str
    progressed: bool = False
    answered: int = 0
    # Its latest failure, in words that hold nothing of a request.
    doubt: str = ""
    # How long ago it failed each request that another replica then answered.
    blamed_s: list[float] = []
    paces: list[LatencySample] = []

    # The rest is about requests that wait for it now. Those that wait for their clients are left out.
    in_hand: int = 0
    # A stream has begun, so tokens are due all the time.
    mid_answer: bool = False
    # How long it may fairly take over its longest prompt, and over its longest silent answer.
    reading_s: float = 0
    answering_s: float = 0
    # That answer, with all the benefit of the doubt.
    at_most_s: float = 0


class HealthReport(Struct):
    router: str
    replicas: dict[str, HealthSignal]
