"""The health reports that routers publish about replicas, and that node agents use to eject them."""

from msgspec import Struct


class LatencySample(Struct, array_like=True, gc=False):
    """One answer, as a measure of its replica's speed."""

    seconds: float
    prompt_tokens: int
    written_tokens: int
    company: int


class HealthSignal(Struct, omit_defaults=True):
    """What one router has seen of one replica since its last report."""

    fleet_id: str
    progressed: bool = False
    answered: int = 0
    # Its latest failure, in words that quote no request.
    doubt: str = ""
    # How many seconds ago it failed each request that another replica then answered.
    blamed_s: list[float] = []
    paces: list[LatencySample] = []

    # The rest is about the requests in flight, except those that are waiting for their clients.
    in_hand: int = 0
    # A stream has begun, so tokens should be arriving continuously.
    mid_answer: bool = False
    # The seconds allowed for its longest prefill, and for its longest unstreamed response.
    reading_s: float = 0
    answering_s: float = 0
    # Upper bound, in seconds, on the longest unstreamed response.
    at_most_s: float = 0


class HealthReport(Struct):
    router: str
    replicas: dict[str, HealthSignal]
