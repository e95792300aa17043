import json
import shutil

import numpy as np
import pytest
from toys import SHORT, cli, heart, save

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json
from nnunet_dpu.trained.location import locate
from nnunet_dpu.workflows import distill
from nnunet_dpu.workflows.material import gather


def test_unlabelled_scans_need_no_variables_and_a_rerun_resumes(workspace, tmp_path, monkeypatch, capsys):
    space = workspace()
    archive = shutil.make_archive(tmp_path / "teacher", "zip", space.teacher())
    for kind in ("raw", "preprocessed", "results"):
        monkeypatch.delenv(f"nnUNet_{kind}")
    (tmp_path / "settings.json").write_text(json.dumps(SHORT))
    command = [
        "distill",
        archive,
        "--images",
        space.raw / "imagesTr",
        "--settings",
        tmp_path / "settings.json",
        "-o",
        tmp_path / "m.onnx",
    ]
    scan = space.raw / "imagesTr/case4_0000.nii.gz"
    whole = scan.read_bytes()
    scan.write_bytes(whole[:-900])
    assert cli(*command) == 1
    assert "case4_0000.nii.gz is truncated" in capsys.readouterr().err
    scan.write_bytes(whole)
    with monkeypatch.context() as patch:
        patch.setattr(distill, "_export", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert cli(*command) == 130
    capsys.readouterr()
    assert cli(*command) == 0
    printed = capsys.readouterr().out
    assert "already finished" in printed
    assert "Agreement with Teacher" in printed
    assert read_json(tmp_path / "m.report.json")["measure"] == "agreement"
    assert cli(*command, "--budget", "1h") == 1
    assert "other budget" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "m.work")
    assert cli(*command) == 1
    assert "exists already" in capsys.readouterr().err


def test_labelled_and_unlabelled_together(workspace, tmp_path):
    space = workspace()
    images = shutil.copytree(space.raw / "imagesTr", tmp_path / "more")
    (images / "case3_0000.nii.gz").rename(images / "new.nii.gz")
    facts, page = distill.run_job(
        distill.Job(
            teacher=space.teacher("all"), output=tmp_path / "m.onnx", images=images, dataset=space.raw, settings=SHORT
        )
    )
    (split,) = read_json(tmp_path / "m.work/preprocessed/Dataset001_Toy/splits_final.json")
    assert sorted(split["train"]) == ["case2", "case3", "case4", "case5", "new.frame0"]
    assert sorted(facts["models"][1]["case_dice"]) == sorted(split["val"]) == ["case0", "case1"]
    assert facts["measure"] == "dice"
    assert "leaked" in page.read_text()


def test_unlisted_labels_are_refused(workspace, tmp_path, capsys):
    space = workspace()
    save(space.raw / "labelsTr/case3.nii.gz", np.uint8(255) * (heart()[1] > 0))
    assert cli("distill", space.teacher(), "-o", tmp_path / "m.onnx") == 1
    assert "case3: It holds the label 255" in capsys.readouterr().err


def test_only_folds_that_saw_no_validation_case_teach(workspace):
    space = workspace()
    space.teacher(0)
    teacher = locate(space.teacher(1))
    assert list(gather(teacher, space.setup, space.raw, None).teacher.checkpoints) == ["0"]
    assert list(gather(teacher, space.setup, None, space.raw / "imagesTr").teacher.checkpoints) == ["0", "1"]
    renamed = shutil.copytree(space.raw, space.root / "mine")
    shutil.copy(space.preprocessed / "splits_final.json", renamed)
    assert list(gather(teacher, space.setup, renamed, None).teacher.checkpoints) == ["0"]
    with pytest.raises(DPUError, match="--images"):
        gather(teacher, space.setup, None, None)


@pytest.mark.parametrize("budget", ["20", "-5m", "soon", "0s"])
def test_a_budget_needs_a_unit(budget, capsys):
    with pytest.raises(SystemExit):
        cli("distill", "teacher", "-o", "m.onnx", f"--budget={budget}")
    assert "not a duration" in capsys.readouterr().err
