"""A reading that version 0.1.0 left in Redis is stored after an upgrade."""

import time
from datetime import timedelta

from django.utils import timezone

from fleetops.fleets.metrics import arrivals
from fleetops.fleets.metrics.key_usage import unpack
from fleetops.fleets.metrics.samples import take_samples
from serving.protocol import redis_keys
from serving.router.metrics import outbox
from serving.router.metrics.meter import KeyUsage, RequestSample

# As that version encodes it, with NOW and FLEET to be filled in.
READING = (
    '{"since":NOW.0,"until":NOW.5,"fleets":{"FLEET":{"replicas":{"r0":{"busy_slot_s":1.5,'
    '"queue_times":{"1":2},"first_tokens":{"300":1},"latencies":{"700":1,"1000":1},"queue_s":0.001,'
    '"first_token_s":0.25,"latency_s":1.5,"admitted":2,"prompt_tokens":14,"completion_tokens":6},'
    '"":{"refused":1,"late":1,"errors":{"queue_full":1}}},"arrivals":{"NOW":3},"placed":2,'
    '"services":[[0.5,NOW,7,3,250,600,1]],"keys":{"key":{"requests":3,"slot_s":1.5}}}},"keys_used":["key"]}'
)


def test_its_counts_arrivals_and_sampled_requests_are_stored(fleet, redis):
    now = int(time.time())
    redis.rpush(redis_keys.METER_READINGS, READING.replace("NOW", str(now)).replace("FLEET", fleet.id))
    take_samples(redis)
    sample = fleet.samples.get(heard=True)
    assert (sample.admitted, sample.refused, sample.late, sample.unplaced) == (2, 1, 1, 1)
    assert (sample.busy_slot_s, sample.latencies) == (1.5, {"700": 1, "1000": 1})
    assert unpack(sample.by_key) == {"key": KeyUsage(requests=3, slot_s=1.5)}
    [(_, block)] = arrivals.blocks(fleet, timezone.now() - timedelta(minutes=5), timezone.now())
    assert sum(filter(None, block.arrivals)) == 3
    assert block.services == [RequestSample(0.5, now, 7, 3, 250, 600, 1)]
    assert outbox.waiting(redis) == []
