"""framework_uses.py USE FOLDER: a use of a framework on 2 ranks, as if dictcomm did not exist.

Each rank saves its result in the folder, with the patch's count of calls if there is one.
"""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.utils.data import DataLoader, TensorDataset


def trained(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 / (seed + 1))
    model(torch.randn(5, 4)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def sharded_state(seed):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    model, optimizer = states.get_state_dict(*trained(seed))
    table = distribute_tensor(torch.randn(7, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
    return {"model": model, "optimizer": optimizer, "table": table, "step": seed}


def loaded(folder):
    state = sharded_state(1)
    dcp.load(state, checkpoint_id=folder)
    assert state["step"] == 0
    return {**state, "table": state["table"].full_tensor()}


def checkpoint(folder):
    metadata = dcp.save(sharded_state(0), checkpoint_id=folder)
    return loaded(folder), repr(metadata.state_dict_metadata)


def async_checkpoint(folder):
    dcp.async_save(sharded_state(0), checkpoint_id=folder).result()
    return loaded(folder)


def failing_checkpoint(folder):
    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if dist.get_rank() == 1:
                raise OSError(28, "No space left on device", "shard")
            return super().write_data(plan, planner)

    try:
        dcp.save(sharded_state(0), storage_writer=Writer(folder))
    except dcp.CheckpointException as error:
        return {rank: (cause, str(cause), trace.format()[-1]) for rank, (cause, trace) in error.failures.items()}
    raise AssertionError("it was saved")


def load_from_rank_0(_folder):
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    saved = states.get_state_dict(*trained(0)) if dist.get_rank() == 0 else ({}, {})
    model, optimizer = trained(1)
    states.set_model_state_dict(model, saved[0], options=options)
    states.set_optimizer_state_dict(model, optimizer, saved[1], options=options)
    assert model[0].weight.equal(trained(0)[0][0].weight)
    return model.state_dict(), optimizer.state_dict()


def zero_redundancy(_folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(trained(0)[0])
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    model(torch.randn(5, 4) + dist.get_rank()).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict(to=0)
    return optimizer.state_dict() if dist.get_rank() == 0 else None


def accelerate_gathers(_folder):
    from accelerate import Accelerator
    from accelerate.utils import gather_object

    accelerator = Accelerator(cpu=True)
    batches = accelerator.prepare(DataLoader(range(11), batch_size=2))
    texts = [accelerator.gather_for_metrics([f"text {int(index)}" for index in batch]) for batch in batches]
    return gather_object([{"rank": dist.get_rank(), "path": Path("a/b")}]), texts


def accelerate_dispatch(_folder):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    rows = [{"x": torch.full((3,), float(index)), "y": index} for index in range(11)]
    return list(accelerator.prepare(DataLoader(rows, batch_size=2)))


def lightning_fit(folder):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = trained(0)[0]

        def training_step(self, batch):
            loss = self.net(batch[0]).square().mean()
            self.log("loss", loss, on_epoch=True, on_step=False, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss", save_top_k=2, save_last=True)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=3, default_root_dir=folder, callbacks=[saver], **options)
    trainer.fit(Task(), DataLoader(TensorDataset(torch.randn(16, 4)), batch_size=4))
    dist.barrier()
    return str(Path(saver.best_model_path).relative_to(folder)), torch.load(saver.best_model_path)["state_dict"]


def mean_average_precision(_folder):
    from torchmetrics.detection import MeanAveragePrecision

    torch.manual_seed(dist.get_rank())
    metric = MeanAveragePrecision(iou_type=("bbox", "segm"))
    for count in range(1, 5):
        corners, masks = torch.rand(count, 2) * 50, torch.rand(count, 16, 16) > 0.3
        truth = {"boxes": torch.cat([corners, corners + 30], 1), "labels": torch.arange(count) % 2, "masks": masks}
        found = {"boxes": truth["boxes"] + torch.rand(count, 4) * 8, "masks": masks & (torch.rand(masks.shape) > 0.2)}
        metric.update([{**truth, **found, "scores": torch.rand(count)}], [truth])
    scores = dict(metric.compute())
    assert 0 < scores["segm_map"] < 1
    return scores


def mmengine_results(_folder):
    from mmengine.dist import collect_results

    mine = [
        ({"img_id": index}, {"bboxes": torch.full((index, 4), 0.5).numpy()}) for index in range(dist.get_rank(), 6, 2)
    ]
    return collect_results(mine, 5, "gpu"), collect_results(mine, 5, "cpu")


def mmengine_instances(_folder):
    from mmengine.dist import collect_results
    from mmengine.structures import InstanceData

    results = collect_results([InstanceData(scores=torch.full((2,), dist.get_rank()))], 2, "gpu")
    return results and [(type(each).__name__, each.to_dict()) for each in results]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    output = Path(sys.argv[2])
    result = globals()[sys.argv[1]](output / "work")
    calls = sys.modules["dictcomm.torch"].patched_calls() if "dictcomm" in sys.modules else None
    (output / f"{dist.get_rank()}.pickle").write_bytes(pickle.dumps((result, calls)))
    dist.barrier()
    dist.destroy_process_group()
