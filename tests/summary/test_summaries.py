import itertools
import json
import math
import time

import numpy as np
import pytest

import orbit_lite as ol
from orbit_lite.errors import DamagedFileError, OrbitWarning
from tests.helpers import Counter, Scripted, controller_for


def strict_rows(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def run_with_output(folder, output, **arguments):
    evaluator = Scripted()
    evaluator.eval_end = lambda: output
    controller = controller_for(Counter(), folder, evaluator, **arguments)
    return controller.train_and_evaluate(2, eval_interval=1)


def test_numbers_are_recorded_exactly_in_strict_json(tmp_path):
    output = {
        "nan": math.nan,
        "low": np.float32("-inf"),
        "step": ol.Variable(np.array(0.1)),
        "big": 2**62 + 1,
        "flag": np.True_,
        "deep": {"few": np.array([1, math.inf]), "pair": (1, np.int8(2))},
    }
    run_with_output(tmp_path, output)
    assert [row["step"] for row in strict_rows(tmp_path / "eval.jsonl")] == [1, 2]
    last = {name: points[-1][1] for name, points in ol.summary.read(tmp_path).items()}
    assert math.isnan(last["eval/nan"])
    assert (last["eval/low"], last["eval/step"], last["eval/big"]) == (-math.inf, 0.1, 2**62 + 1)
    assert last["eval/flag"] is True
    assert (last["eval/deep/few"], last["eval/deep/pair"]) == ([1, math.inf], [1, 2])


@pytest.mark.parametrize("value", [np.zeros(1000), "text", [0] * 1000, 1j, object])
def test_what_a_summary_cannot_hold_is_returned_and_left_out_with_one_warning(tmp_path, value):
    with pytest.warns(OrbitWarning, match="'odd'") as caught:
        output = run_with_output(tmp_path, {"odd": value, "loss": 1})
    assert len(caught) == 1
    assert np.all(output["odd"] == value)
    record = ol.summary.read(tmp_path)
    assert "eval/odd" not in record
    assert record["eval/loss"] == [(1, 1), (2, 1)]


@pytest.mark.parametrize("use_summary_optimization", [False, True])
def test_in_step_summaries_record_on_the_interval(
    tmp_path, use_while_loop, use_summary_optimization
):
    buffer = np.zeros(100)

    def on_step(step):
        buffer[:] = np.arange(100) * step
        ol.summary.scalar("count", np.array(step))
        ol.summary.histogram("values", buffer)
        buffer[:] = -1

    trainer = Counter(
        on_step=on_step,
        use_while_loop=use_while_loop,
        use_summary_optimization=use_summary_optimization,
    )
    controller_for(trainer, tmp_path, summary_interval=3).train(10)
    record = ol.summary.read(tmp_path)
    assert record["train/count"] == [(3, 3), (6, 6), (9, 9)]
    assert [step for step, _ in record["train/total"]] == [5, 10]
    step, histogram = record["train/values"][0]
    assert (step, histogram.num, histogram.sum, histogram.min, histogram.max) == (
        3,
        100,
        14850,
        0,
        297,
    )
    assert histogram.percentile(50) == pytest.approx(147, rel=0.05)


def test_a_histogram_counts_non_finite_values_apart(tmp_path):
    trainer = Counter(on_step=lambda _: ol.summary.histogram("h", [[-4, math.nan], [0, 1e300]]))
    controller_for(trainer, tmp_path, summary_interval=1).train(1)
    assert strict_rows(tmp_path / "train.jsonl")
    ((_, histogram),) = ol.summary.read(tmp_path)["train/h"]
    assert (histogram.num, histogram.non_finite, histogram.sum_squares) == (3, 1, math.inf)
    assert [histogram.percentile(q) for q in (1, 50, 100)] == [-4, 0, 1e300]


def test_hooks_and_evaluations_record_at_their_own_step(tmp_path):
    evaluator = Scripted(lambda step: ol.summary.scalar("inner", step) or 0)
    controller_for(
        Counter(), tmp_path, {"a": evaluator}, train_actions=[lambda _: ol.summary.scalar("x", 1)]
    ).train_and_evaluate(7)
    record = ol.summary.read(tmp_path)
    assert (record["train/x"], record["eval/a/inner"]) == ([(5, 1), (7, 1)], [(7, 7)])


def test_a_step_that_got_no_data_records_nothing(tmp_path):
    trainer = Counter(range(2))
    trainer.train_step = lambda iterator: (ol.summary.scalar("x", 1), next(iterator))
    controller_for(trainer, tmp_path, summary_interval=1).train(-1)
    assert ol.summary.read(tmp_path)["train/x"] == [(1, 1), (2, 1)]


def test_without_an_interval_the_log_says_why_nothing_is_recorded(tmp_path, caplog):
    controller_for(Counter(on_step=lambda step: ol.summary.scalar("x", step)), tmp_path).train(9)
    assert "train/x" not in ol.summary.read(tmp_path)
    assert caplog.text.count("summary_interval") == 1


@pytest.mark.parametrize(("value", "message"), [([1, 2], "one number"), ("a", "real numbers")])
def test_a_bad_scalar_is_named(tmp_path, value, message):
    trainer = Counter(on_step=lambda _: ol.summary.scalar("x", value))
    with pytest.raises(ol.errors.OrbitError, match=f"'x' must be {message}"):
        controller_for(trainer, tmp_path, summary_interval=1).train(1)


def test_a_writer_gets_the_rows_and_is_flushed_also_after_an_error():
    class Collecting(ol.summary.Writer):
        def start(self, step, target):
            events.append(("start", step, target))

        def write(self, row):
            events.append((row.kind, row.step, row.values["total"]))

        def flush(self):
            events.append("flush")

    events, trainer = [], Counter(on_step=lambda step: 1 / (3 - step))
    with pytest.raises(ZeroDivisionError):
        ol.Controller(trainer=trainer, steps_per_loop=2, summary_writers=[Collecting()]).train(9)
    assert events == [("start", 0, 9), ("train", 2, 1), "flush"]


def test_a_writer_learns_of_a_rollback_before_its_next_row_or_flush(tmp_path):
    class Collecting:
        def start(self, step, target):
            events.append(("start", step, target))

        def write(self, row):
            events.append(row.step)

        def flush(self):
            events.append("flush")

    def ruin_once(output):
        output["total"] = math.nan if output["total"] == 45 else 0

    events, actions = [], [ruin_once, ol.actions.RollbackOnNonFinite()]
    controller_for(
        Counter(), tmp_path, train_actions=actions, summary_writers=[Collecting()]
    ).train(10)
    assert events[:7] == [("start", 0, 10), "flush", 5, ("start", 0, 10), 0, "flush", 5]


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: data.rstrip(),
        lambda data: data + b'{"step": 15, "values": {"to',
        lambda data: data + bytes(100_000),
    ],
    ids=["crlf", "cr", "bom", "blank_lines", "no_last_newline", "torn", "zeros"],
)
def test_a_resaved_or_torn_record_reads_and_goes_on_the_same(tmp_path, resave):
    controller_for(Counter(), tmp_path).train(10)
    path, before = tmp_path / "train.jsonl", ol.summary.read(tmp_path)
    path.write_bytes(resave(path.read_bytes()))
    assert ol.summary.read(tmp_path) == before
    controller_for(Counter(), tmp_path).train(15)
    assert ol.summary.read(tmp_path)["train/total"] == [(5, 10), (10, 45), (15, 105)]


@pytest.mark.parametrize("line", ["oops", "[]", '{"step": "1", "values": {}}', '{"step": 1}'])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "eval.jsonl").write_text(f'{{"step": 1, "values": {{}}}}\n{line}\n')
    with pytest.raises(DamagedFileError, match=r"Line 2 of .*eval\.jsonl"):
        ol.summary.read(tmp_path)


def test_a_record_in_utf_16_is_refused_and_left_as_it_is(tmp_path):
    controller_for(Counter(), tmp_path).train(10)
    path = tmp_path / "train.jsonl"
    path.write_bytes(resaved := path.read_text().encode("utf-16"))
    with pytest.raises(DamagedFileError, match=r"train\.jsonl is not UTF-8"):
        controller_for(Counter(), tmp_path).train(15)
    assert path.read_bytes() == resaved


def test_a_name_may_hold_the_replacement_character(tmp_path):
    (tmp_path / "eval.jsonl").write_text('{"step": 1, "values": {"\ufffd": 2}}\n', "utf-8")
    assert ol.summary.read(tmp_path) == {"eval/\ufffd": [(1, 2)]}


def test_reading_a_missing_folder_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ol.summary.read(tmp_path / "nowhere")


def test_evaluation_rows_may_have_a_folder_of_their_own(tmp_path):
    run_with_output(tmp_path, {"loss": 1}, eval_summary_dir=tmp_path / "eval")
    assert "eval/loss" in ol.summary.read(tmp_path / "eval")
    assert "eval/loss" not in ol.summary.read(tmp_path)


def test_the_input_wait_is_reported_where_it_is_measured(tmp_path, use_while_loop):
    controller_for(Counter(itertools.count(), use_while_loop=use_while_loop), tmp_path).train(5)
    (row,) = strict_rows(tmp_path / "train.jsonl")
    assert row["values"]["steps_per_second"] > 0
    assert (0 < row["values"].get("input_wait_fraction", 0) < 1) != use_while_loop


def test_pipeline_statistics_reach_the_summaries(tmp_path):
    def data(count):
        return ol.Dataset.from_arrays(np.arange(count)).apply(ol.data.bytes_produced_stats("bytes"))

    evaluator = Scripted()
    evaluator.eval_dataset = lambda: data(3)
    controller_for(Counter(data(100)), tmp_path, {"a": evaluator}).train_and_evaluate(7)
    record = ol.summary.read(tmp_path)
    assert [(step, each.num, each.sum) for step, each in record["train/bytes"]] == [
        (5, 5, 40),
        (7, 2, 16),
    ]
    assert [(step, each.num) for step, each in record["eval/a/bytes"]] == [(7, 3)]


def test_a_subscribed_aggregator_takes_the_statistics_instead(tmp_path):
    def data():
        iterator = iter(ol.Dataset.range(9).apply(ol.data.latency_stats("wait")))
        aggregator.subscribe(iterator)
        return iterator

    aggregator = ol.data.StatsAggregator()
    controller_for(Counter(data), tmp_path).train(7)
    assert aggregator.get_summary()["wait"].num == 7
    assert "train/wait" not in ol.summary.read(tmp_path)


@pytest.mark.parametrize(("slow_from", "target"), [(0, 5), (0, 20), (5, 20)])
def test_waiting_for_input_is_said_once_with_the_slowest_stage(tmp_path, caplog, slow_from, target):
    def decode(index):
        time.sleep(0.03 * (index >= slow_from))
        return index

    controller_for(Counter(ol.Dataset.range(99).map(decode).map(int)), tmp_path).train(target)
    (message,) = [message for message in caplog.messages if "waits for its input" in message]
    assert "decode" in message
    assert "num_threads" in message
