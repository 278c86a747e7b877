"""Denoising loops: their scheduler, their timesteps, their guidance and their noise."""

import copy

import diffusers
import precision_probe
import pytest
import torch
import transformers

STEPS = 4
TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(32,))
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT, bos_token_id=0, eos_token_id=1))
    return torch.nn.ModuleDict({"unet": unet, "vae": vae, "text": text}).eval().bfloat16().float()


def paint(models, path, *, dtype=torch.bfloat16, kind="EulerDiscrete", scale=3.0, seed=0, fault=None, **options):
    """A loop as pipelines have it. Returns the last latents."""
    models, scheduler = copy.deepcopy(models).to(dtype), getattr(diffusers, f"{kind}Scheduler")()
    scheduler.set_timesteps(STEPS)
    if fault == "prediction":
        scheduler.register_to_config(prediction_type="v_prediction")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad(), precision_probe.record(models["unet"], path, on_full="block", **options):
        prompts = models["text"](torch.tensor([[0, 1, 1, 1], [0, 7, 8, 1]])).last_hidden_state
        latents = torch.randn(1, 4, 8, 8, generator=generator).to(dtype) * scheduler.init_noise_sigma
        for time in scheduler.timesteps:
            given = scheduler.scale_model_input(torch.cat([latents] * 2), time)
            given = 1.05 * given if fault == "latents" and time == 0 else given
            given_time = time.to(dtype) if fault == "timestep" else time
            plain, prompted = models["unet"](given, given_time, prompts).sample.chunk(2)
            extra = {"generator": generator} if kind == "DDPM" else {}
            latents = scheduler.step(plain + scale * (prompted - plain), time, latents, **extra).prev_sample
    return latents


def compared(models, tmp_path, kind="EulerDiscrete", task="tensor", **target):
    paint(models, tmp_path / "golden", dtype=torch.float32, kind=kind, task=task)
    paint(models, tmp_path / "target", kind=kind, task=task, **target)
    return precision_probe.compare(tmp_path / "target", tmp_path / "golden").to_dict()


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("kind", ["EulerDiscrete", "DDIM", "DDPM", "DPMSolverMultistep", "UniPCMultistep", "PNDM"])
def test_a_healthy_loop_with_guidance_matches(models, tmp_path, kind, task):
    # Noise is drawn in the model's dtype, so only a run that follows the other gets the same.
    report = compared(models, tmp_path, kind, task, follow=tmp_path / "golden")
    assert report["verdict"] == "match", report["summary"]


def test_a_scheduler_begins_each_step_but_the_first_and_ends_the_last(models, tmp_path):
    paint(models, tmp_path / "dump")
    entries = precision_probe.open_dump(tmp_path / "dump").entries("scheduler")
    assert [entry.step for entry in entries if entry.slot == "output.0"] == [1, 2, 3, 3]


def test_later_steps_alone_match_although_their_latents_have_drifted(models, tmp_path):
    paint(models, tmp_path / "golden", dtype=torch.float32, step="2-3")
    paint(models, tmp_path / "target", step="2-3")
    assert (report := precision_probe.compare(tmp_path / "target", tmp_path / "golden")), report


def test_recording_changes_no_latent(models, tmp_path):
    assert torch.equal(
        paint(models, tmp_path / "on", kind="DDPM"), paint(models, tmp_path / "off", kind="DDPM", step=99)
    )


def test_another_kind_of_prediction_is_the_schedulers_fault(models, tmp_path):
    first = compared(models, tmp_path, fault="prediction")["first_divergence"]
    assert (first["module"], first["step"], first["slot"]) == ("scheduler", 1, "output.0")


def test_latents_that_are_scaled_otherwise_are_seen_below_the_noise_of_earlier_steps(models, tmp_path):
    report = compared(models, tmp_path, fault="latents")
    assert (report["first_divergence"]["step"], report["first_divergence"]["signal"]) == (3, "blend")
    assert "it looks like a constant gain of 1.0" in report["summary"]


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_a_timestep_may_not_be_rounded(models, tmp_path, task):
    report = compared(models, tmp_path, task=task, fault="timestep")
    assert report["first_divergence"]["signal"] == "timestep"
    assert "is the timestep 1000, and should be 999" in report["summary"]


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_another_guidance_scale_is_told(models, tmp_path, task):
    report = compared(models, tmp_path, task=task, scale=2.0)
    assert "the code between steps 0 and 1 makes the error" in report["summary"]
    assert report["first_divergence"]["looks_like"]["text"] == "a guidance scale of 2, where the golden run has 3"


def test_other_noise_is_named_with_the_advice_to_follow(models, tmp_path):
    report = compared(models, tmp_path, seed=1)
    assert "the runs drew other noise" in report["summary"]
    assert report["next_steps"][0]["with"] == "follow"


@pytest.mark.parametrize("is_used", [False, True])
def test_other_noise_counts_only_if_it_is_used(tmp_path, is_used):
    model = torch.nn.Conv2d(3, 8, 1)
    for name in ("target", "golden"):
        with torch.no_grad(), precision_probe.record(model, tmp_path / name):
            noise = torch.randn(1, 3, 8, 8)
            model(noise if is_used else torch.ones(1, 3, 8, 8))
    report = precision_probe.compare(tmp_path / "target", tmp_path / "golden")
    assert (report.verdict, "other noise" in str(report)) == ("diverged" if is_used else "match", is_used)


def test_a_run_that_follows_gets_the_golden_noise_at_every_step(models, tmp_path):
    golden = paint(models, tmp_path / "golden", kind="DDPM", task="statistics")
    assert not torch.equal(paint(models, tmp_path / "alone", kind="DDPM", seed=1), golden)
    assert torch.equal(paint(models, tmp_path / "target", kind="DDPM", seed=1, follow=tmp_path / "golden"), golden)


def test_a_run_with_too_little_noise_cannot_be_followed(models, tmp_path):
    paint(models, tmp_path / "golden", kind="DDIM")
    with pytest.raises(ValueError, match=r"holds no more noise of the shape \[1, 4, 8, 8\]"):
        paint(models, tmp_path / "target", kind="DDPM", follow=tmp_path / "golden")


PIPELINE = """
import sys, torch, diffusers
pipeline = diffusers.StableDiffusionPipeline.from_pretrained("pipeline", torch_dtype=getattr(torch, sys.argv[1]))
if sys.argv[2:]:
    norm = pipeline.vae.decoder.conv_norm_out
    norm.forward = lambda x, healthy=norm.forward: 1.1 * healthy(x)
pipeline("a b", num_inference_steps=3, height=8, width=8, output_type="pt")
"""


def test_a_whole_pipeline_is_recorded_followed_and_replayed(models, tmp_path, probe):
    words = {word: number for number, word in enumerate(["<|startoftext|>", "<|endoftext|>", "a</w>", "b</w>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=8)
    scheduler = diffusers.EulerAncestralDiscreteScheduler(steps_offset=1)
    parts = (models["vae"], models["text"], tokenizer, models["unet"], scheduler, None, None)
    diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(tmp_path / "pipeline")
    (tmp_path / "paint.py").write_text(PIPELINE)
    for words in [
        ["golden", "--", "python", "paint.py", "float32"],
        ["healthy", "--follow", "golden", "--", "python", "paint.py", "bfloat16"],
        ["faulty", "--follow", "golden", "--", "python", "paint.py", "bfloat16", "with a fault"],
    ]:
        assert (ran := probe("run", "--dump-path", *words)).status == 0, ran.err
    for command in (["compare", "healthy", "golden"], ["replay", "healthy", "--model", "pipeline"]):
        assert (ran := probe(*command)).status == 0, ran.out + ran.err
    assert probe("compare", "healthy", "golden").json["impact"]["psnr"] > 30
    for command in (["compare", "faulty", "golden"], ["replay", "faulty", "--model", "pipeline"]):
        assert probe(*command).json["first_divergence"]["module"] == "AutoencoderKL#2.decoder.conv_norm_out"
