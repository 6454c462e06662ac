"""Which stage holds a pipeline back, and what to try."""

from orbit_lite.data._observer import Observer
from orbit_lite.data._stage import Stage
from orbit_lite.data._threads import Prefetch


def name_slowest(last: Stage, observer: Observer) -> str | None:
    """Such as "map(decode), with 91% of the pipeline's time: give it num_threads=4 if ..."."""
    seconds = {stage: observer.meter(stage).seconds / stage.threads for stage in last.lineage()}
    total = sum(seconds.values())
    if not total:
        return None
    slowest = max(seconds, key=seconds.__getitem__)
    advice = slowest.advice
    if not any(isinstance(stage, Prefetch) and slowest in stage.lineage() for stage in seconds):
        advice += ". Also end the pipeline with prefetch(2), so that it runs during the step"
    return f"{slowest.label}, with {seconds[slowest] / total:.0%} of the pipeline's time: {advice}"
