import pytest

import orbit_lite as ol


def test_one_replica_runs_inline():
    strategy = ol.get_strategy()
    assert (strategy.num_replicas, strategy.is_chief) == (1, True)

    def replica_step(x):
        context = ol.distribute.get_replica_context()
        return context.all_reduce("sum", x) + context.replica_id

    data = strategy.distribute_datasets_from_function(lambda context: [context.num_replicas + 2])
    value = strategy.run(replica_step, args=(next(iter(strategy.distribute_dataset(data))),))
    assert strategy.local_results(value) == (3,)
    assert strategy.reduce("mean", value) == strategy.broadcast(value) == 3


def test_an_unknown_op_lists_the_known_ones():
    with pytest.raises(ValueError, match="'sum', 'mean', 'min', 'max'"):
        ol.get_strategy().reduce("average", 1)


def test_a_scope_ends():
    default = ol.get_strategy()
    with ol.distribute.Strategy().scope() as strategy:
        assert ol.get_strategy() is strategy
    assert ol.get_strategy() is default
