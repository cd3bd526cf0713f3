"""torchrun --nproc-per-node 2 examples/train.py FILES STEPS. A second run resumes the first."""

import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from opserve_kernels import Dataset, FixedLenFeature, FixedLenSequenceFeature

features = {"id": FixedLenFeature([], "int64")}
features["image"] = FixedLenFeature([32, 32, 3], "uint8", decode="image")
features["boxes"] = FixedLenSequenceFeature([4], "float32", allow_missing=True)
data, steps, saved = Dataset(sys.argv[1], features), int(sys.argv[2]), Path("checkpoint.pt")
distributed.init_process_group("gloo")
torch.manual_seed(0)
counter = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 1, 1))
step, weights = torch.load(saved) if saved.exists() else (0, counter.state_dict())
counter.load_state_dict(weights)
model = nn.parallel.DistributedDataParallel(counter)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
batches = BatchSampler(sampler := DistributedSampler(data), batch_size=8, drop_last=False)
while step < steps:
    epoch, done = divmod(step, len(batches))
    sampler.set_epoch(epoch)
    left = list(batches)[done:][: steps - step]
    for rows in DataLoader(data, batch_sampler=left, num_workers=2, collate_fn=list):
        images = torch.stack([torch.tensor(row["image"]) for row in rows]).permute(0, 3, 1, 2) / 255
        counts = torch.tensor([float(len(row["boxes"])) for row in rows])
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(images).flatten(), counts)).backward()
        optimizer.step()
        step, ids = step + 1, [int(row["id"]) for row in rows]
        print(f"rank {sampler.rank} step {step} loss {loss:.4f} ids {ids}\n", end="", flush=True)
        if sampler.rank == 0:
            torch.save((step, counter.state_dict()), saved.with_suffix(".new"))
            saved.with_suffix(".new").replace(saved)
distributed.destroy_process_group()
