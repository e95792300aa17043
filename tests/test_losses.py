import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from scipy.special import expit, rel_entr, softmax

from nnunet_dpu.architectures.dpunet import Scales
from nnunet_dpu.distillation.methods import METHODS, Lesson
from nnunet_dpu.distillation.objective import Objective, scale_weights
from nnunet_dpu.losses import distillation as losses
from nnunet_dpu.losses.answers import MISSING, Best, pack, unpack
from nnunet_dpu.losses.reference import Heads, Reference
from nnunet_dpu.losses.sampling import sample_cells
from nnunet_dpu.losses.supervised import Dice, supervised_loss

seeds = st.integers(0, 1000)
VARIANTS = [
    Dice(),
    Dice(squared=True),
    Dice(average="micro"),
    Dice(weights=[3, 1]),
    Dice(weights="generalised"),
    Dice(weights="generalised", average="micro", batch=True),
    Dice(jaccard=True, squared=True, average="micro"),
]


def classes(labels, count=3, ignore=None):
    return Reference(labels, Heads.of([[label] for label in range(count)], ignore=ignore))


# Class 1 has overlap 1.5, predicted mass 2 (1.5 squared) and volume 2. Class 2 has 0.25, 0.75 (0.3125) and 1.
@pytest.mark.parametrize(
    ("dice", "expected"),
    [
        (Dice(), (3 / 4 + 0.5 / 1.75) / 2),
        (Dice(squared=True), (3 / 3.5 + 0.5 / 1.3125) / 2),
        (Dice(average="micro"), 3.5 / 5.75),
        (Dice(weights=[3, 1]), (3 * 3 / 4 + 0.5 / 1.75) / 4),
        (Dice(weights=[3, 1], average="micro"), 9.5 / 13.75),
        (Dice(weights="generalised", average="micro"), (3 / 4 + 0.5) / (4 / 4 + 1.75)),
        (Dice(weights="generalised"), (3 / 16 + 0.5 / 1.75) / 1.25),
        (Dice(jaccard=True), (1.5 / 2.5 + 0.25 / 1.5) / 2),
    ],
)
def test_dice_variants_match_worked_values(dice, expected):
    probabilities = torch.tensor([[[1, 0.5, 0.5, 0], [0, 0.5, 0.25, 0]]])
    masks = torch.tensor([[[1, 1, 0, 0], [0, 0, 1, 0]]]).bool()
    assert dice.score(probabilities, masks).item() == pytest.approx(expected, abs=2e-5)


def test_batch_dice_pools_images():
    probabilities, masks = torch.tensor([[[1.0, 1, 1]], [[0, 0, 0]]]), torch.tensor([[[1, 1, 1]], [[1, 0, 0]]]).bool()
    assert Dice(batch=False).score(probabilities, masks).item() == pytest.approx(1 / 2, abs=1e-4)
    assert Dice(batch=True).score(probabilities, masks).item() == pytest.approx(6 / 7, abs=1e-4)


@pytest.mark.parametrize("dice", VARIANTS)
def test_dice_gradients(dice):
    torch.manual_seed(0)
    reference = classes(torch.randint(4, (2, 3, 4)), ignore=3)
    logits = torch.randn(2, 3, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: supervised_loss(x, reference, dice), logits)


@pytest.mark.parametrize("dice", VARIANTS)
@pytest.mark.parametrize("present", [[0], [0, 1]])
def test_a_perfect_answer_scores_one_though_classes_are_empty(dice, present):
    masks = classes(torch.tensor(present).repeat(1, 4, 2)).masks[:, 1:]
    probabilities = masks.float().requires_grad_()
    score = dice.score(probabilities, masks)
    score.backward()
    assert score.item() == pytest.approx(1)
    assert probabilities.grad.isfinite().all()


@pytest.mark.parametrize("dice", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_does_not_overflow(dice, dtype):
    torch.manual_seed(0)
    logits, reference = torch.randn(1, 3, 600, 600).to(dtype), classes(torch.randint(3, (1, 600, 600)))
    expected = supervised_loss(logits.double(), reference, dice).item()
    assert supervised_loss(logits, reference, dice).item() == pytest.approx(expected, abs=1e-5)


@given(seeds, st.booleans(), st.booleans(), st.booleans(), st.sampled_from([(6, 8), (2, 4, 6)]))
def test_the_default_is_nnunets_loss(seed, regions, ignore, batch, size):
    torch.manual_seed(seed)
    labels, logits = torch.randint(4 if ignore else 3, (2, *size)), torch.randn(2, 3, *size)
    options = {"batch_dice": batch, "smooth": 1e-5, "ddp": False, "do_bg": regions}
    if regions:
        heads = [[1, 2], [2], [1]]
        target = torch.stack([torch.isin(labels, torch.tensor(head)) for head in heads + [[3]] * ignore], 1)
        expected = DC_and_BCE_loss({}, options, use_ignore_label=ignore)(logits, target)
    else:
        heads = [[0], [1], [2]]
        stock = DC_and_CE_loss(options, {}, ignore_label=3 if ignore else None, dice_class=MemoryEfficientSoftDiceLoss)
        expected = stock(logits, labels[:, None])
    reference = Reference(labels, Heads.of(heads, regions=regions, ignore=3 if ignore else None))
    assert supervised_loss(logits, reference, Dice(batch=batch)).item() == pytest.approx(expected.item(), abs=1e-5)


def test_scales_are_weighted_and_sampled_as_in_nnunet():
    assert scale_weights(3) == pytest.approx([4 / 7, 2 / 7, 1 / 7])
    reference = classes(torch.randint(3, (2, 4, 16, 8)))
    expected = torch.nn.functional.interpolate(reference.masks.float(), (4, 4, 4), mode="nearest-exact")
    assert torch.equal(reference.coarse((1, 4, 2)).masks, expected.bool())


def organs(count=60):
    """Blocks of 3 voxels, so that borders run through cells of 2."""
    blocks = torch.randint(count, (2, 8, 8, 8)) * (torch.rand(2, 8, 8, 8) < 0.3)
    return blocks.repeat_interleave(3, 1).repeat_interleave(3, 2).repeat_interleave(3, 3)


@pytest.mark.parametrize("dice", [dice for dice in VARIANTS if dice.weights is None])
def test_a_sample_of_cells_keeps_the_loss_and_its_gradient(dice):
    torch.manual_seed(0)
    reference = classes(organs(51), 50, ignore=50)
    gain = torch.tensor(6.0, requires_grad=True)
    logits = gain * reference.masks.roll(1, 2) + torch.randn(reference.masks.shape)
    losses = [supervised_loss(logits, reference, dice)]
    for phase in np.arange(0.025, 1, 0.05):
        cells, sample = sample_cells(reference, (2, 2, 2), phase)
        picked = replace(reference, answers=logits).at(cells, (2, 2, 2), cells).answers
        assert picked.numel() <= 8 * reference.labels.numel()
        losses.append(supervised_loss(picked, sample, dice))
    whole, *sampled = ([loss.item(), torch.autograd.grad(loss, gain, retain_graph=True)[0].item()] for loss in losses)
    assert np.mean(sampled, 0) == pytest.approx(whole, rel=0.04)


def test_generalised_dice_is_never_sampled():
    reference, strides = classes(organs(50), 50), [([2] * 3, [1] * 3)]
    objective = Objective(dice=Dice(weights="generalised"), head_strides=strides)
    _, (scored,) = objective.answer(lambda x, with_features: Scales([x], []), reference.masks.float(), reference)
    assert scored is reference


def test_few_classes_are_scored_at_every_voxel():
    reference = classes(organs(8), 8)
    assert sample_cells(reference, (2, 2, 2), 0.5) == (None, reference)


@given(seeds, st.sampled_from([3, 4, 118, 300]), st.booleans())
def test_packed_answers_keep_the_best_heads_and_their_scores(seed, count, regions):
    torch.manual_seed(seed)
    best = Best.of(3 * torch.randn(5, 7, count), 3, regions=regions)
    found = unpack(pack(best, count), count)
    assert torch.equal(found.heads, best.heads.long())
    torch.testing.assert_close(found.scores, best.scores.clamp(-10, 10), atol=10.5 * count / 2**15, rtol=0)


@given(seeds, st.booleans())
def test_the_stored_term_is_kl_plus_a_soft_dice_where_the_teacher_answered(seed, regions):
    student, teacher = np.random.default_rng(seed).normal(0, 1.2, (2, 3, 3, 40))
    answers = pack(Best.of(torch.tensor(teacher).movedim(1, -1), 3, regions=regions), 3).movedim(-1, 1)
    answers[2] = MISSING
    loss = partial(losses.answer_loss, packed=answers, counts=torch.ones(3, 1, 40), regions=regions)
    q, p = (expit(x[:2]) if regions else softmax(x[:2], 1) for x in (student, teacher))
    kl = (rel_entr(p, q) + rel_entr(1 - p, 1 - q)).mean() if regions else rel_entr(p, q).sum(1).mean()
    dice = (2 * (p * q).sum((0, 2)) / (p**2 + q**2).sum((0, 2)))[int(not regions) :].mean()
    assert loss(torch.tensor(student).float()).item() == pytest.approx(kl + 1 - dice, abs=2e-3)
    assert loss(torch.tensor(teacher).float()).item() == pytest.approx(0, abs=1e-4)


def test_pooling_keeps_thin_structures_and_drops_ignored_voxels():
    pooled = classes(torch.tensor([[[1, 0, 3, 3], [0, 0, 3, 3]]]), ignore=3).pooled((1, 2))
    assert pooled[0, :, 0].tolist() == [[True, False], [True, False], [False, False]]


def test_kd_matches_a_worked_value():
    teacher = torch.tensor([2 * math.log(3), 0.0]).view(1, 2, 1, 1)  # At T = 2: 3/4 and 1/4, against halves.
    expected = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert losses.kd_loss(torch.zeros(1, 2, 1, 1), teacher, temperature=2).item() == pytest.approx(expected)


@given(seeds, st.floats(0.5, 8), st.booleans())
def test_kd_matches_scipy(seed, temperature, regions):
    student, teacher = np.random.default_rng(seed).normal(0, 3, (2, 2, 3, 4, 5))
    q, p = (expit(x / temperature) if regions else softmax(x / temperature, 1) for x in (student, teacher))
    expected = temperature**2 * (rel_entr(p, q) + regions * rel_entr(1 - p, 1 - q)).sum(1).mean()
    found = losses.kd_loss(torch.tensor(student), torch.tensor(teacher), temperature=temperature, regions=regions)
    assert found.item() == pytest.approx(expected, rel=1e-5)


def test_comparison_terms_match_worked_values():
    orthogonal, equal = torch.eye(2).view(2, 2, 1, 1), torch.ones(2, 1, 1, 1)
    assert losses.similarity_loss(orthogonal, equal).item() == pytest.approx((2 * (1 - 0.5**0.5) ** 2 + 1) / 4)
    features = torch.tensor([3.0, 4.0]).view(1, 2, 1, 1)
    assert losses.feature_normalised(torch.full((1, 1, 2, 2), 10.0), features, 4).unique().tolist() == [8]
    masks = classes(torch.tensor([[[0, 1]]])).masks
    maps = losses.cosine_maps(torch.eye(2).view(1, 2, 1, 2), masks)
    assert losses.perspective_loss(maps, masks).item() == pytest.approx(math.log(1 + math.exp(-10)), abs=1e-6)


def lesson(seed=0):
    torch.manual_seed(seed)
    labels = torch.randint(3, (2, 4, 4)).repeat_interleave(2, 1).repeat_interleave(2, 2)
    labels[1][labels[1] == 2] = 0
    student, teacher = (
        Scales([torch.randn(2, 3, n, n) for n in (8, 4)], [torch.randn(2, width, n, n) for n in sizes])
        for width, sizes in [(5, (8, 4)), (7, (8, 4, 2))]
    )
    return Lesson(student, teacher, classes(labels), [2 / 3, 1 / 3]), labels


def method(name, example, alpha=1, beta=1):
    made = METHODS[name](alpha=alpha, beta=beta, temperature=2)
    made.prepare(example)
    return made


@given(seeds)
def test_mavkd_matches_the_five_steps_written_out(seed):
    example, labels = lesson(seed)
    mavkd, kd, avkd = method("mavkd", example, alpha=0.5, beta=3), 0, 0
    for scale, weight in enumerate(example.weights):
        projection, distances = mavkd.projections[scale], []
        projected = torch.conv2d(example.student.features[scale], projection.weight[..., None, None], projection.bias)
        for image in range(2):
            masks = [
                torch.max_pool2d((labels[image] == j)[None].float(), 2**scale)[0] > 0 for j in labels[image].unique()
            ]
            pairs = [
                [f[image][:, mask].mean(1) for f in (projected, example.teacher.features[scale])] for mask in masks
            ]
            distances.append(np.mean([(1 - s @ t / s.norm() / t.norm()).item() for s, t in pairs]))
        q, p = (softmax(side.logits[scale].numpy() / 2, 1) for side in (example.student, example.teacher))
        kd, avkd = kd + weight * 4 * rel_entr(p, q).sum(1).mean(), avkd + weight * np.mean(distances)
    assert {name: term.item() for name, term in mavkd(example).items()} == pytest.approx(
        {"kd": 0.5 * kd, "avkd": 3 * avkd}, rel=1e-4
    )


@pytest.mark.parametrize("name", ["mavkd", "mavkd_projected", "akd"])
@pytest.mark.parametrize("collapsed", [True, False])
def test_class_vectors_cannot_be_matched_by_collapse(name, collapsed):
    """However the projections learn, constant student features lose, and features that tell classes apart win."""
    example, _ = lesson()
    informative = [example.reference.pooled((n, n)).float() for n in (8, 4)]
    ours = [torch.ones_like(features) if collapsed else features for features in informative]
    example = Lesson(
        example.student._replace(features=ours),
        example.teacher._replace(features=informative),
        example.reference,
        example.weights,
    )
    learner = method(name, example)
    optimizer = torch.optim.Adam(learner.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        terms = learner(example)
        sum(terms.values()).backward()
        optimizer.step()
    assert terms["avkd"] > 0.25 if collapsed else terms["avkd"] < 0.02
