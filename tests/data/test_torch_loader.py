import gc
import multiprocessing
import random

import pytest

import orbit_lite as ol
from orbit_lite.errors import OrbitWarning
from tests.helpers import controller_for

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

# Other tests leave JAX's threads in this process, and small machines have few cores.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


class Augmented(torch.utils.data.Dataset):
    def __init__(self, noise=1):
        self.noise, self.reads = noise, 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.reads += 1
        return index + self.noise * (torch.rand(()) + random.random()) / 2


class Recorder(ol.StandardTrainer):
    scratch_attributes = ("seen",)

    def __init__(self, data, seen):
        super().__init__(data)
        self.seen = seen

    def train_step(self, iterator):
        self.seen.append((next(iterator).tolist(), torch.rand(()).item()))


def batches(folder, make_loader, *targets, repeat=True):
    seen = []
    for target in targets:
        torch.manual_seed(0)
        random.seed(0)
        data = ol.Dataset.from_iterable(make_loader()).repeat() if repeat else make_loader()
        controller_for(Recorder(data, seen), folder).train(target)
    return seen


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_loader_resumes_inside_and_between_passes(
    tmp_path, caplog, workers, own_generator
):
    def loader():
        generator = torch.Generator().manual_seed(1) if own_generator else None
        return DataLoader(Augmented(), 3, True, num_workers=workers, generator=generator)

    whole = batches(tmp_path / "whole", loader, 13)
    assert batches(tmp_path / "broken", loader, 2, 4, 5, 7, 13) == whole
    assert whole[:4] != whole[4:8]
    assert "skipping 2 elements" in caplog.text


def test_a_loader_is_a_dataset_as_it_is(tmp_path):
    def loader():
        return DataLoader(Augmented(), shuffle=True)

    whole = batches(tmp_path / "whole", loader, -1, repeat=False)
    assert batches(tmp_path / "broken", loader, 3, -1, repeat=False) == whole
    assert len(whole) == 10


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize(("workers", "own_generator"), [(0, False), (0, True), (2, True)])
def test_a_stateful_loader_is_asked_instead(tmp_path, caplog, workers, own_generator):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader():
        generator = torch.Generator().manual_seed(1) if own_generator else None
        return stateful.StatefulDataLoader(
            Augmented(noise=0), 3, True, num_workers=workers, generator=generator
        )

    whole = batches(tmp_path / "whole", loader, 13)
    assert batches(tmp_path / "broken", loader, 2, 4, 5, 8, 13) == whole
    assert "replay" not in caplog.text


def test_each_pass_sets_the_samplers_epoch(tmp_path):
    def loader():
        sampler = torch.utils.data.DistributedSampler(range(10), num_replicas=1, rank=0)
        return DataLoader(range(10), 10, sampler=sampler)

    expected = loader()
    for epoch, (batch, _) in enumerate(batches(tmp_path, loader, 2, 4)):
        expected.sampler.set_epoch(epoch)
        assert batch == list(expected.sampler)


def test_persistent_workers_keep_the_order_and_warn_of_their_generators(tmp_path):
    def loader():
        return DataLoader(range(10), 3, True, num_workers=1, persistent_workers=True)

    whole = batches(tmp_path / "whole", loader, 13)
    with pytest.warns(OrbitWarning, match="persistent_workers=False"):
        assert batches(tmp_path / "broken", loader, 2, 6, 13) == whole


def test_a_loader_that_is_not_in_order_warns(tmp_path):
    with pytest.warns(OrbitWarning, match="in_order=True"):
        batches(tmp_path, lambda: DataLoader(range(9), num_workers=1, in_order=False), 2, 4)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_dropped_trainer_leaves_no_worker(tmp_path, persistent):
    gc.collect()
    before = set(multiprocessing.active_children())
    batches(tmp_path, lambda: DataLoader(range(9), num_workers=2, persistent_workers=persistent), 2)
    gc.collect()
    assert set(multiprocessing.active_children()) <= before
