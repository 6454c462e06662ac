import pytest

import orbit_lite as ol


def test_epochs_open_and_close_around_loops_also_across_a_restore():
    step = ol.utils.create_global_step()
    helper, events = ol.utils.EpochHelper(5, step), []
    for _ in range(6):
        began = helper.epoch_begin()
        step.assign_add(2)
        state, helper = helper.state_dict(), ol.utils.EpochHelper(5, step)
        helper.load_state_dict(state)
        events.append((began, helper.current_epoch, helper.batch_index, helper.epoch_end()))
    assert events == [
        (True, 0, 2, False),
        (False, 0, 4, False),
        (False, 0, 6, True),
        (True, 1, 2, False),
        (False, 1, 4, True),
        (True, 2, 2, False),
    ]


def test_an_epoch_cannot_end_before_it_begins():
    with pytest.raises(ol.errors.FailedPreconditionError, match="epoch_begin"):
        ol.utils.EpochHelper(5, ol.Variable(0)).epoch_end()
