from dataclasses import replace

import pytest
from toys import SHORT, load, make_setup, save

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.statistics import paired_gain
from nnunet_dpu.files import write_json
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast, nnUNetTrainerDPUFastMAVKD
from nnunet_dpu.workflows.trial import Trial


def test_a_trial_keeps_the_leak_rule_and_returns_only_its_own_result(workspace, tmp_path, monkeypatch):
    def variant(epochs):
        return type("Mine", (nnUNetTrainerDPUFast,), {"defaults": {"network": "fast", "epochs": epochs}})

    space, folder = workspace(), tmp_path / "trial"
    space.teacher(0)
    teacher, loaded, opener = space.teacher(1, seed=1), [], TrainedModel.load
    monkeypatch.setattr(TrainedModel, "load", lambda where: loaded.append(list(where.checkpoints)) or opener(where))
    monkeypatch.setattr("nnunet_dpu.export.held_out.MAX_HELD_OUT", 1)
    trial = Trial(
        dataset=space.raw.name, configuration="2d", settings=SHORT, trainer=nnUNetTrainerDPUFastMAVKD, teacher=teacher
    )
    result = trial.run(folder)
    assert (loaded, result["leaked"], result["validation"]["cases"]) == ([["0"], ["0"]], False, 2)
    assert trial.run(folder) == result
    assert paired_gain([result["validation"]], [result["validation"]])["mean"] == 0
    monkeypatch.setattr(Trial, "_result", lambda *arguments: {"leaked": arguments[4] and arguments[4].leaked})
    assert replace(trial, teacher=teacher / "fold_1").run(tmp_path / "leaky")["leaked"]
    alone = replace(trial, teacher=None, trainer=variant(1))
    assert alone.run(tmp_path / "alone") == replace(alone, trainer=variant(1)).run(tmp_path / "alone")
    with pytest.raises(DPUError, match="trainer: was"):
        replace(alone, trainer=variant(2)).run(tmp_path / "alone")
    write_json(space.preprocessed / "nnUNetPlans.json", make_setup(batch_size=3).plans.plans)
    file = space.raw / "labelsTr/case0.nii.gz"
    save(file, load(file)[::-1])
    with pytest.raises(DPUError, match=r"(?s)plans: was.*cases: was"):
        trial.run(folder)
