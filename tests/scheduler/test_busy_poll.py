from shoal.scheduler.shell.busy_poll import BusyPoll

WINDOW = 1000


def after_short_waits(count, poll=None, start=0):
    poll = poll or BusyPoll(WINDOW)
    for index in range(count):
        poll.waited(start + 100 * index, 0, start + 100 * index + 50)
    return poll


def test_polling_begins_after_two_short_waits_in_a_row():
    assert [after_short_waits(n).allowance_ns(500) for n in range(4)] == [0, 0, WINDOW, WINDOW]


def test_a_model_that_is_slower_than_the_window_is_never_polled_for():
    poll = BusyPoll(WINDOW)
    for start in range(0, 100_000, 10_000):
        poll.waited(start, 0, start + 10)
        assert poll.allowance_ns(start + 10) == 0
        poll.waited(start + 10, 0, start + 9000)
        assert poll.allowance_ns(start + 9000) == 0


def test_a_miss_bars_polling_in_proportion_to_the_time_that_it_lost():
    poll = after_short_waits(2)
    poll.waited(1000, 3000, 4000)
    after_short_waits(2, poll, start=5000)
    assert poll.allowance_ns(4000 + 20 * 3000 - 1) == 0
    assert poll.allowance_ns(4000 + 20 * 3000) == WINDOW


def test_a_window_of_zero_turns_it_off():
    assert after_short_waits(5, BusyPoll(0)).allowance_ns(500) == 0
