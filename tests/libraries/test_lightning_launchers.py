"""Lightning starts its own ranks in three ways. The switch must reach each."""

import pytest
from switched import NO_EFFECT, TOOK_EFFECT, python

SCRIPT = """
import sys, torch, pytorch_lightning as pl

class Experts(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.values = torch.nn.ParameterList(torch.zeros(()) for _ in range(3))

    def training_step(self, batch):
        return -self.values[self.global_rank]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def on_train_end(self):
        sys.stdout.write(f"{[value.item() for value in self.values]}\\n")
        sys.stdout.flush()

if __name__ == "__main__":
    settings = {"accelerator": "cpu", "devices": 2, "max_steps": 4, "barebones": True}
    trainer = pl.Trainer(strategy=sys.argv[1], **settings)
    trainer.fit(Experts(), torch.utils.data.DataLoader(range(8)))
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_notebook"])
def test_a_script_that_ddp_cannot_train_runs_unchanged(strategy, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    output, errors = python("-m", "lazyreduce.run", "train.py", strategy, cwd=tmp_path)
    assert output.splitlines() == ["[2.0, 2.0, 0.0]"] * 2
    assert errors.count(TOOK_EFFECT) == 1 and NO_EFFECT not in errors


def test_without_the_switch_it_fails(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    _, errors = python("train.py", "ddp_notebook", cwd=tmp_path, status=1)
    assert "parameters that were not used" in errors
