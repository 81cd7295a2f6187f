"""A loss with a physical constraint, and a callback that logs to MLflow, offline. In this folder:

domain-parallel train globe.yaml loss._target_=own.conserving loss.strength=0.1 callbacks=own.MLflow
"""

import os
from pathlib import Path


def conserving(prediction, target, weight, batch, strength=1.0):
    """The mean square error, and a penalty on any drift of the mean geopotential at 500 hPa over the globe."""
    error = ((prediction - target).square() * weight).sum() / weight.sum()
    z = batch.outputs.index("z500")
    before = batch.statistics.input.restore(batch.input)[:, batch.inputs.index("z500")]
    change = (batch.restore(prediction)[:, z] - before) / batch.statistics.target.std[z]
    drift = (change * weight[:, z]).sum((1, 2)) / weight[:, z].sum((1, 2))
    return error + strength * drift.square().mean()


class MLflow:
    """Logs into a local folder. A run that is resumed goes on in the same MLflow run, whose id is its state."""

    def __init__(self, folder="mlruns"):
        self.folder, self.id, self.client = Path(folder).absolute(), None, None

    def on_start(self, run):
        if run.rank == 0:
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
            os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
            from mlflow import MlflowClient

            self.client = MlflowClient(self.folder.as_uri())
            self.id = self.id or self.client.create_run("0", run_name=run.folder.name).info.run_id

    def on_step(self, run, metrics):
        for name, value in metrics.items() if self.client else ():
            self.client.log_metric(self.id, name, value, step=run.step)

    def on_end(self, run, summary):
        if self.client:
            self.client.log_dict(self.id, summary, "summary.json")
            self.client.set_terminated(self.id)

    def state_dict(self):
        return {"id": self.id}

    def load_state_dict(self, state):
        self.id = state["id"]
