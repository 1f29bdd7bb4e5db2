from fleetops.sizing.performance.replica_model import rising_curve, worthwhile_slots


def straight(slope):
    return [(2**power, 1 + slope * (2**power - 1)) for power in range(9)]


def test_slots_double_while_that_adds_a_quarter_to_throughput():
    assert [worthwhile_slots(straight(slope)) for slope in (1, 0.1, 0)] == [1, 16, 256]


def test_one_poor_step_does_not_hide_a_gain_beyond_it():
    assert worthwhile_slots([(1, 1), (2, 2), (4, 2.1), (8, 4.2)]) == 4


def test_a_curve_begins_alone_and_never_falls():
    assert rising_curve([(8, 1.4), (1, 1.1), (2, 0.9), (4, 1.5)]) == ((1, 1), (2, 1), (4, 1.5), (8, 1.5))
