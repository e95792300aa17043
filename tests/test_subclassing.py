"""Extending a trainer as people extend nnU-Net's."""

from pathlib import Path

import pytest
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoMirroring import nnUNetTrainerNoMirroring
from nnunetv2.training.nnUNetTrainer.variants.training_length.nnUNetTrainer_Xepochs import nnUNetTrainer_5epochs
from toys import CPU

from nnunet_dpu.errors import DPUError
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast


def train(space, members, *mixins, **settings):
    kind = type("nnUNetTrainerMine", (nnUNetTrainerDPUFast, *mixins), members)
    trainer = kind(space.plans(**settings), "2d", 0, space.setup.dataset, CPU)
    trainer.logger.plot_progress_png = lambda folder: None
    trainer.run_training()
    return trainer


def setting(**attributes):
    def __init__(self, plans, configuration, fold, dataset_json, device):
        nnUNetTrainerDPUFast.__init__(self, plans, configuration, fold, dataset_json, device)
        vars(self).update(attributes)

    return {"__init__": __init__}


@pytest.mark.parametrize("where", [setting, dict])
def test_attributes_are_honoured(workspace, where):
    members = where(num_epochs=3, num_iterations_per_epoch=2, initial_lr=0.01, weight_decay=0.5)
    trainer = train(workspace(), members, schedule="constant")
    group = trainer.optimizer.param_groups[0]
    assert (trainer.current_epoch, trainer.schedule.step, group["lr"], group["weight_decay"]) == (3, 6, 0.01, 0.5)
    assert "learning_rate 0.01" in Path(trainer.log_file).read_text()


def test_nnunets_variants_mix_in(workspace):
    trainer = train(workspace(), {}, nnUNetTrainer_5epochs, nnUNetTrainerNoMirroring)
    assert (trainer.current_epoch, trainer.inference_allowed_mirroring_axes) == (5, None)


def test_epoch_hooks_are_called_in_nnunets_order(workspace):
    calls = []
    inner = [f"{part}_epoch_{end}" for part in ("train", "validation") for end in ("start", "end")]
    stages = ["epoch_start", *inner, "epoch_end"]

    def hook(name):
        return lambda self, *given: (calls.append(name), getattr(nnUNetTrainerDPUFast, f"on_{name}")(self, *given))

    train(workspace(), {f"on_{name}": hook(name) for name in stages})
    assert calls == 2 * stages


@pytest.mark.parametrize(
    ("members", "settings", "message"),
    [
        ({"train_step": print}, {}, "overrides train_step"),
        ({"_build_loss": print}, {}, '"dice" setting'),
        ({"configure_optimizers": print}, {}, '"optimizer"'),
        ({"get_training_transforms": print}, {}, '"augmentation"'),
        (setting(num_epochs=3), {"minutes": 1}, "num_epochs.*minutes"),
        (setting(initial_lr=-1), {}, "learning_rate"),
        (setting(enable_deep_supervision=False), {}, "enable_deep_supervision"),
    ],
)
def test_what_would_do_nothing_is_refused(workspace, members, settings, message):
    with pytest.raises(DPUError, match=message):
        train(workspace(), members, **settings)
