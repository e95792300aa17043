"""What a model's structures and labels are called."""

from pathlib import Path

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import atomic
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.scans.palette import Structure, colour


def structures_of(spec: ModelSpec) -> list[Structure]:
    """Classes by their labels, or regions in the order in which they are painted. No background or ignore label."""
    values = {name: tuple(map(int, v if isinstance(v, list) else [v])) for name, v in spec.labels.items()}
    named = [(name, members) for name, members in values.items() if name != "ignore" and any(members)]
    if spec.regions:
        return [Structure(name, members, label) for (name, members), label in zip(named, spec.head_labels)]
    return sorted((Structure(name, members, members[0]) for name, members in named), key=lambda one: one.label)


def label_names(spec: ModelSpec) -> dict[int, str]:
    """A name for each value in a mask. A region's own label lies only where no later region was painted."""
    structures, names = structures_of(spec), {}
    for index, one in enumerate(structures):
        inner = [other for other in structures[index + 1 :] if other.label != one.label and other.label in one.members]
        outermost = [a.name for a in inner if not any(set(a.members) < set(b.members) for b in inner)]
        names[one.label] = one.name + f" without {', '.join(outermost)}" * bool(outermost)
    return names


def save_itk_snap_labels(spec: ModelSpec, path: Path) -> None:
    """Write a label description file for ITK-SNAP, whose names can hold neither a quotation mark nor a line break."""
    if path.suffix.lower() not in (".txt", ".label"):
        raise DPUError(f"ITK-SNAP's label file must end in .txt or .label: got {path}.")
    lines = [
        "# ITK-SnAP Label Description File",
        '# Label, red, green, blue, opacity, shown in 2D, shown in 3D, "name"',
        '0 0 0 0 0 0 0 "Clear Label"',
    ]
    for label, name in sorted(label_names(spec).items()):
        plain = " ".join(name.replace('"', "'").split())
        lines.append(f'{label} {" ".join(map(str, colour(label)))} 1 1 1 "{plain}"')
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial:
        partial.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")
