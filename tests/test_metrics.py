import math

import numpy as np
import pytest

import orbit_lite as ol


@pytest.mark.parametrize("size", range(1, 7))
def test_the_mean_does_not_depend_on_the_batch_size(size):
    mean = ol.metrics.Mean()
    for batch in ol.Dataset.from_arrays(np.array([1, 1, 1, 1, 6])).batch(size):
        mean.update(batch)
    assert mean.result() == 2


@pytest.mark.parametrize("size", [1, 100_000])
def test_float16_is_summed_in_64_bits(size):
    total = ol.metrics.Sum()
    for _ in range(100_000 // size):
        total.update(np.ones(size, np.float16))
    assert total.result() == 100_000


def test_weights_go_with_rows_and_weight_zero_hides_even_nan():
    mean = ol.metrics.Mean()
    mean.update([[1, 3], [math.nan, math.inf]], weights=[True, False])
    mean.update(8.0, weights=2)
    assert mean.result() == 5


def test_nan_with_weight_shows():
    mean = ol.metrics.Mean()
    mean.update([1, math.nan], weights=[1, 0.5])
    assert math.isnan(mean.result())


def test_a_reset_metric_is_empty():
    mean, total = ol.metrics.Mean(), ol.metrics.Sum()
    for metric in mean, total:
        metric.update(3)
        metric.reset()
    assert math.isnan(mean.result())
    assert total.result() == 0


@pytest.mark.parametrize(("values", "weights"), [((4,), (4, 1)), ((4, 3), (3,)), ((), (4,))])
def test_weights_that_would_broadcast_wrongly_are_refused(values, weights):
    with pytest.raises(ValueError, match="do not fit"):
        ol.metrics.Mean().update(np.ones(values), np.ones(weights))


@pytest.mark.parametrize("values", ["a", None, 1j, {"a": 1}])
def test_values_must_be_real(values):
    with pytest.raises(TypeError, match="real numbers"):
        ol.metrics.Sum().update(values)
