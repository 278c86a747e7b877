"""Models of pictures and sound: their rows, their samples, and what a wrong input looks like."""

import copy

import precision_probe
import pytest
import torch
import transformers
from medialab.models import pictures, sounds
from torch import nn

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def convolutions(dimensions=2, channels=3):
    torch.manual_seed(0)
    convolution, norm = (getattr(nn, f"{name}{dimensions}d") for name in ("Conv", "BatchNorm"))
    layers = [convolution(channels, 32, 3, padding=1), norm(32), nn.ReLU(), convolution(32, 48, 3, padding=1)]
    return nn.Sequential(*layers, nn.ReLU(), convolution(48, channels, 1)).eval().bfloat16().float()


@pytest.fixture
def photos():
    torch.manual_seed(0)
    return torch.cat([pictures(24), pictures(24)]).sigmoid()


def record(model, path, *batches, dtype=torch.float32, task="tensor", fault=None):
    model = copy.deepcopy(model).to(dtype)
    if fault:
        model[3].forward = lambda x, healthy=model[3].forward: fault(healthy(x))
    with torch.no_grad(), precision_probe.record(model, path, task=task, on_full="block"):
        for batch in batches:
            model(batch.to(dtype))
    return path


def compared(model, tmp_path, target, golden, task="tensor", fault=None):
    target = record(model, tmp_path / "target", *target, dtype=torch.bfloat16, task=task, fault=fault)
    return precision_probe.compare(target, record(model, tmp_path / "golden", *golden, task=task)).to_dict()


def scaled(index, factor):
    def fault(result):
        result[index] *= factor
        return result

    return fault


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (scaled((..., 0), 0.9), "at the left border"),
        (scaled((..., -1, slice(None)), 0.9), "at the bottom border"),
        (scaled(2, 1.1), "in sample 2"),
        (scaled((1, ..., 5, 7), 0), "in pixel [5, 7] of sample 1"),
    ],
)
def test_a_fault_is_placed_in_the_picture(tmp_path, photos, task, fault, words):
    report = compared(convolutions(), tmp_path, [photos], [photos], task, fault)
    assert report["first_divergence"]["module"] == "3"
    assert words in report["summary"]


def test_a_channel_is_the_second_axis_in_any_memory_format(tmp_path, photos):
    moved = photos.contiguous(memory_format=torch.channels_last)
    report = compared(convolutions(), tmp_path, [moved], [photos], fault=scaled((slice(None), 17), 0))
    assert report["first_divergence"]["looks_like"]["text"] == "channel 17 is all zeros, and the rest is right"
    assert report["first_divergence"]["metrics"]["worst_element"]["index"][1] == 17


@pytest.mark.parametrize("tasks", [("tensor", "statistics"), ("statistics", "tensor")])
def test_summaries_compare_with_tensors_and_with_exported_ones(tmp_path, photos, probe, tasks):
    record(convolutions(), tmp_path / "target", photos, dtype=torch.bfloat16, task=tasks[0])
    record(convolutions(), tmp_path / "golden", photos, task=tasks[1])
    assert probe("compare", "target", "golden").status == 0
    whole, summarised = ("target", "golden") if tasks[0] == "tensor" else ("golden", "target")
    probe("export", whole, "--format", "summaries", "-o", "small")
    assert probe("compare", "small", summarised).json["coverage"]["not_recorded"] == 0


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("batches", [[[3], [1], [0], [2]], [[2, 3, 0, 1]], [[3, 0, 1], [2]]])
def test_samples_line_up_by_their_content(tmp_path, photos, task, batches):
    rebatched = [photos[batch] for batch in batches]
    assert compared(convolutions(), tmp_path / "a", [photos], rebatched, task)["verdict"] == "match"
    assert compared(convolutions(), tmp_path / "b", rebatched, [photos], task)["verdict"] == "match"
    report = compared(convolutions(), tmp_path / "c", [photos], rebatched, task, scaled(2, 1.1))
    assert "in sample 2" in report["summary"]


def test_samples_line_up_when_only_a_later_batch_has_another_order(tmp_path, photos):
    golden, target = [photos[[0, 1]], photos[[2, 3]]], [photos[[0, 1]], photos[[3, 2]]]
    assert compared(convolutions(), tmp_path, golden, target)["verdict"] == "match"


def test_an_op_that_puts_the_samples_in_the_golden_runs_order_is_at_fault(tmp_path, photos):
    report = compared(convolutions(), tmp_path, [photos], [photos.flip(0)], fault=lambda result: result.flip(0))
    assert report["first_divergence"]["module"] == "3"


@pytest.mark.parametrize("is_in_target", [True, False])
def test_a_sample_that_one_run_lacks_rules_out_a_match(tmp_path, photos, is_in_target):
    runs = [[photos], [photos[[2, 1]]]]
    report = compared(convolutions(), tmp_path, *(runs if is_in_target else runs[::-1]))
    assert report["verdict"] == "inconclusive"
    assert "samples 0, 3" in report["summary"]


def normalised(photos):
    return (photos - MEAN) / DEVIATION


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda photos: (photos - 0.5) / 0.5, "gains of 0.458, 0.448, 0.45 and offsets of -0.03, -0.088, -0.188"),
        (lambda photos: normalised(photos.flip(1)), "channels 0, 2 have changed places, as in BGR against RGB"),
        (lambda photos: normalised(photos).roll(1, -1), "the same values, 1 pixel to the right"),
        (lambda photos: normalised(photos).roll((-2, -1), (-2, -1)), "2 pixels up and 1 pixel to the left"),
        (lambda photos: normalised(photos).flip(-1), "the same picture, mirrored"),
        (lambda photos: normalised(photos) + 0.25, "a constant offset of 0.25"),
    ],
)
def test_a_picture_that_was_prepared_in_another_way_is_explained(tmp_path, photos, prepare, words):
    report = compared(convolutions(), tmp_path, [prepare(photos)], [normalised(photos)])
    assert report["first_divergence"]["kind"] == "input"
    assert words in report["summary"]


def test_another_picture_is_not_explained(tmp_path, photos):
    report = compared(convolutions(), tmp_path, [photos[:2]], [photos[2:]])
    assert (report["first_divergence"]["kind"], report["first_divergence"]["looks_like"]) == ("input", None)


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda sound: nn.functional.pad(sound[..., :600], (0, 1400)), "it is all zeros from frame 600 on"),
        (lambda sound: sound.roll(160, -1), "the same values, 160 frames later"),
    ],
)
def test_a_sound_that_was_prepared_in_another_way_is_explained(tmp_path, prepare, words):
    torch.manual_seed(0)
    sound = sounds(2000)[:, None] + 0.1
    assert words in compared(convolutions(1, 1), tmp_path, [prepare(sound)], [sound])["summary"]


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([1, 1, 5, 6, 7], "1 more token at its start"),
        ([1, 5, 2, 2, 6, 7], "2 more tokens at position 2"),
        ([1, 5, 7], "1 fewer token at position 2"),
    ],
)
def test_a_prompt_of_another_length_is_explained(tmp_path, ids, words):
    model = nn.Sequential(nn.Embedding(10, 32))
    for name, given in [("target", ids), ("golden", [1, 5, 6, 7])]:
        with precision_probe.record(model, tmp_path / name):
            model(torch.tensor([given]))
    assert words in precision_probe.compare(tmp_path / "target", tmp_path / "golden").to_dict()["summary"]


def test_the_impact_on_a_picture_is_its_psnr(tmp_path, photos):
    model = convolutions()
    target, golden = copy.deepcopy(model).bfloat16()(photos.bfloat16()).float(), model(photos)
    psnr = 20 * ((golden.max() - golden.min()) / (target - golden).square().mean().sqrt()).log10()
    assert compared(model, tmp_path, [photos], [photos])["impact"]["psnr"] == pytest.approx(psnr.item(), abs=0.01)


@pytest.fixture
def vit():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=24, patch_size=4, num_labels=40, initializer_range=0.1)
    return transformers.ViTForImageClassification(config).eval().bfloat16().float()


def test_the_impact_on_a_classifier_is_its_top_class(tmp_path, photos, vit, probe):
    assert compared(vit, tmp_path, [photos], [photos])["impact"]["unit"] == "sample"
    assert "Impact over 4 samples" in (said := probe("compare", "target", "golden").out)
    assert "the top class agrees" in said


def test_attention_over_a_picture_is_computed_again(tmp_path, photos, vit):
    golden = record(vit, tmp_path / "golden", photos)
    name, attention = [it for it in vit.named_modules() if hasattr(it[1], "scaling")][1]
    attention.scaling *= 1.3
    report = precision_probe.compare(record(vit, tmp_path / "target", photos, dtype=torch.bfloat16), golden).to_dict()
    assert (report["first_divergence"]["module"], report["first_divergence"]["signal"]) == (name, "recomputed")


def test_a_classifier_is_replayed_from_its_checkpoint(tmp_path, photos, vit, probe):
    vit.save_pretrained(tmp_path / "model")
    record(vit, tmp_path / "healthy", photos, dtype=torch.bfloat16)
    assert (ran := probe("replay", "healthy", "--model", "model")).status == 0, ran.out + ran.err
    name, convolution = next(it for it in vit.named_modules() if isinstance(it[1], nn.Conv2d))
    convolution.__class__ = type("Conv2d", (nn.Conv2d,), {"forward": lambda *it: 1.02 * nn.Conv2d.forward(*it)})
    record(vit, tmp_path / "faulty", photos, dtype=torch.bfloat16)
    assert probe("replay", "faulty", "--model", "model").json["first_divergence"]["module"] == name


def test_summaries_line_up_large_pictures_by_their_content(tmp_path):
    torch.manual_seed(0)
    model, large = nn.Sequential(nn.Conv2d(3, 32, 16, stride=16)).bfloat16().float(), pictures(224)
    assert compared(model, tmp_path, [large], [large[1:], large[:1]], "statistics")["verdict"] == "match"
