"""The code of docs/mlflow.md, and its writer through real kills and a rollback."""

import importlib.util
import json
import re

import pytest

from tests.helpers import ROOT, run_python

# One process imports MLflow, which takes seconds, and forks the starts that are killed.
STARTS = """
import json, math, signal, sys
import mlflow.store.tracking.sqlalchemy_store

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("The network was asked for:", arguments, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(refuse_network)
warnings.filterwarnings("ignore", "This process .* is multi-threaded")

class Killer(ol.summary.Writer):
    def __init__(self, method, step):
        setattr(self, method, lambda *_: ol.current_step() == step and os.kill(os.getpid(), 9))

    def write(self, row):
        pass

def ruin_once(output):
    output["odd: $name"] = 1
    if output["total"] == sum(range(50)):
        output["total"] = math.nan

def start(*killer):
    trainer, writer = Trainer(), MlflowWriter("sqlite:///mlflow.db", "killed")
    manager = ol.CheckpointManager(ol.Checkpoint(trainer=trainer), "run", checkpoint_interval=20)
    ol.Controller(
        trainer=trainer,
        steps_per_loop=5,
        checkpoint_manager=manager,
        train_actions=[ruin_once, ol.actions.RollbackOnNonFinite()],
        summary_dir="run",
        summary_writers=[writer, *killer],
    ).train(60)
    return writer

for killer in [Killer("write", 30), Killer("flush", 40)]:  # The second is just before a checkpoint.
    if not os.fork():
        start(killer)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
client = start().client
(run,) = client.search_runs(["0"])
histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
print(json.dumps({key: sorted([p.step, p.value] for p in each) for key, each in histories.items()}))
"""


def test_the_recipe_goes_on_with_one_run_and_logs_each_step_once(tmp_path):
    if not all(map(importlib.util.find_spec, ["mlflow", "sqlalchemy", "alembic"])):
        pytest.skip("needs MLflow with its database packages")
    page = (ROOT / "docs/mlflow.md").read_text()
    writer, use = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    curves = json.loads(run_python("-c", writer + STARTS + use, cwd=tmp_path)[0].splitlines()[-1])
    batches = [*range(40), *range(50, 70)]  # The rollback skips ten.
    assert curves["train/total"] == [[step, sum(batches[:step])] for step in range(5, 61, 5)]
    for key in ("train/steps_per_second", "train/odd___name"):
        assert [step for step, _ in curves[key]] == list(range(5, 61, 5))
