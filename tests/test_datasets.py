"""The importers, on generated files in each challenge's layout."""

import nibabel
import numpy as np
from toys import cli, load, save

from nnunet_dpu.files import read_json


def test_acdc(tmp_path, capsys):
    for number in range(1, 101):
        folder = tmp_path / f"download/training/patient{number:03d}"
        folder.mkdir(parents=True)
        (folder / "Info.cfg").write_text("ED: 1\r\nES: 12\r\nGroup: DCM\r\nNbFrame: 30\r\n")
        for frame in ("01", "01_gt", "12", "12_gt"):
            image = nibabel.Nifti1Image(np.full((3, 4, 2), int(frame[1]), np.int16), np.diag([-1, -1, 1, 1]))
            image.header.set_zooms((1.5, 1.5, 10))
            nibabel.save(image, folder / f"{folder.name}_frame{frame}.nii.gz")
    output = tmp_path / "Dataset027_ACDC"
    assert cli("convert", "acdc", tmp_path / "download", "-o", output) == 0
    (split,) = read_json(output / "splits_final.json")
    parts = [split["train"], split["val"], [file.name for file in (output / "labelsTs").iterdir()]]
    patients = [{name[:10] for name in part} for part in parts]
    assert [len(part) for part in patients] + [len(set.union(*patients))] == [70, 10, 20, 100]
    image = nibabel.load(output / "imagesTr/patient001_ES_0000.nii.gz")
    assert (image.get_fdata().mean(), image.affine.diagonal().tolist()) == (2, [-1.5, -1.5, 10, 1])
    (folder / "patient100_frame12_gt.nii.gz").unlink()
    assert cli("convert", "acdc", tmp_path / "download", "-o", tmp_path / "second") == 1
    assert "patient100_frame12_gt" in capsys.readouterr().err
    assert not (tmp_path / "second").exists()


def test_synapse(tmp_path):
    labels = np.arange(14, dtype=np.uint8).reshape(7, 2, 1)
    for number in [*range(1, 11), *range(21, 41)]:
        for kind in ("img", "label"):
            save(tmp_path / f"RawData/Training/{kind}/{kind}{number:04d}.nii.gz", labels)
    output = tmp_path / "Dataset017_Synapse"
    assert cli("convert", "synapse", tmp_path / "RawData", "-o", output) == 0
    assert [len(list((output / folder).iterdir())) for folder in ("imagesTr", "imagesTs")] == [20, 10]
    names = list(read_json(output / "dataset.json")["labels"])
    found = [names[value] for value in load(output / "labelsTr/case0001.nii.gz").ravel()]
    assert found[1:9] == [
        "spleen",
        "right kidney",
        "left kidney",
        "gallbladder",
        "background",
        "liver",
        "stomach",
        "aorta",
    ]
    assert found[9:] == ["background", "background", "pancreas", "background", "background"]
