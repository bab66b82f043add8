from pocketlm.threads import ThreadGovernor


def mean_threads(governor, seconds, step_seconds, free_cores):
    used = []
    while seconds > 0:
        used.append(governor.threads)
        wall = step_seconds[governor.threads]
        governor.record(wall, wall * min(governor.threads, free_cores))
        seconds -= wall
    return sum(used) / len(used)


def test_threads_are_given_up_while_cores_are_taken_and_regained_after():
    governor = ThreadGovernor(2)
    assert mean_threads(governor, 5, {2: 0.01}, 2) == 2
    assert mean_threads(governor, 60, {1: 0.017, 2: 0.3}, 1.4) < 1.01
    assert mean_threads(governor, 60, {1: 0.017, 2: 0.01}, 2) > 1.85


def test_threads_that_idle_but_still_help_are_kept():
    assert mean_threads(ThreadGovernor(2), 60, {1: 0.015, 2: 0.01}, 1.4) > 1.95
