"""Lightning's Trainer on split samples. Run: torchrun --nproc-per-node 4 examples/frameworks/lightning_trainer.py"""

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import domain_parallel as dp

mesh = dp.init_mesh(domain=2, data=2, device_type="cpu")
dataset = torch.utils.data.TensorDataset(torch.randn(8, 3, 15, 16), torch.randn(8, 1, 15, 16))


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 1, 3, padding=1))
        self.net, self.error = dp.parallelize(net, mesh), torchmetrics.MeanAbsoluteError()

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [dp.shard(tensor, mesh["domain"], dim=2) for tensor in batch]  # only the piece goes to the device

    def training_step(self, batch):
        x, y = batch
        loss = F.mse_loss(prediction := self.net(x), y)
        self.error.update(prediction, y)
        self.log_dict({"loss": loss, "error": self.error}, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Regression()
trainer = lightning.Trainer(
    accelerator="cpu", devices=4, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False
)
trainer.fit(model, dp.data_loader(dataset, mesh, batch_size=2, shuffle=True))
trainer.print(trainer.callback_metrics)
