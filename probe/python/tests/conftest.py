import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from playwright.sync_api import sync_playwright

CHROMIUM_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
WITH_JSON = ("diagnose", "compare", "replay", "check", "trace", "preflight")

SLOW = {
    "test_adapters.py::test_a_run_of_pefts_is_replayed_only_with_its_adapter",
    "test_adapters.py::test_a_server_whose_requests_have_different_adapters_is_not_replayed_whole",
    "test_adapters.py::test_an_engines_adapter_is_replayed",
    "test_attention.py::test_a_replay_is_as_sharp_and_lists_a_page_once",
    "test_c.py",
    "test_candle.py",
    "test_devices.py::test_a_real_model_decodes_in_a_graph_under_probe_run",
    "test_devices.py::test_the_device_lab_holds",
    "test_devices.py::test_the_gpu_commands_timings_run_on_the_simulator",
    "test_diagnose_recording.py",
    "test_diffusion.py::test_a_whole_pipeline_is_recorded_followed_and_replayed",
    "test_docs.py::test_the_commands_of_a_page",
    "test_doctor.py::test_engines_that_have_changed_hang_or_cannot_be_imported",
    "test_doctor.py::test_on_a_broken_simulator",
    "test_flax.py",
    "test_gate.py::test_the_fixture_from_a_first_golden_run_to_a_new_one",
    "test_incidents.py::test_a_nan_born_on_rank_1",
    "test_incidents.py::test_the_op_in_which_the_process_was_killed",
    "test_labs.py::test_the_lab_comes_out_as_expected",
    "test_llama_cpp.py",
    "test_long_prompts.py::test_a_replay_judges_the_whole_rows_and_calls_nothing_a_match",
    "test_long_prompts.py::test_attention_that_is_wrong_in_one_sketched_row_is_no_match",
    "test_long_prompts.py::test_only_probe_run_thins_by_default",
    "test_mindspore.py",
    "test_onnx.py",
    "test_pages.py::test_a_replay_shows_harm_a_cause_and_every_fault",
    "test_ports_in_other_runtimes.py",
    "test_pretrained.py",
    "test_programs.py::test_a_fault_in_the_models_own_code_is_seen_however_it_is_called",
    "test_programs.py::test_a_script_with_a_model_that_runs_only_in_a_compiled_function_is_no_match",
    "test_programs.py::test_deleted_models_are_freed_and_share_one_step",
    "test_programs.py::test_workers_that_start_in_another_order_are_no_divergence",
    "test_ray.py",
    "test_replay.py::test_a_modules_reproducer_fails_on_the_fault_and_passes_without_it",
    "test_replay.py::test_a_replay_keeps_step_with_a_model_that_decodes",
    "test_replay.py::test_one_command_replays_an_engines_dump_through_transformers",
    "test_replay.py::test_operators_are_run_again_with_no_model_and_one_is_reproduced",
    "test_replay_models.py",
    "test_run.py::test_a_program_that_is_killed_before_its_first_recorded_step_is_not_said_to_have_had_no_failure",
    "test_run.py::test_a_server_that_falls_idle_after_a_command_records_the_next_request",
    "test_run.py::test_all_ranks_record_the_same_steps_on_command",
    "test_run.py::test_each_embed_call_of_tei_is_a_step_even_if_its_batch_fails",
    "test_run.py::test_generate_is_recorded_under_the_whole_models_paths",
    "test_run.py::test_modules_inside_compiled_code_are_recorded",
    "test_run.py::test_variables_do_the_same_and_without_them_nothing_is_imported",
    "test_run.py::test_vllm_ascends_calls_reach_our_debugger_on_request",
    "test_run.py::test_workers_without_ranks_share_one_dump",
    "test_sampling.py::test_a_script_follows_under_probe_run",
    "test_survival.py::test_a_full_or_unwritable_disk_stops_only_the_recording",
    "test_survival.py::test_a_long_recording_holds_no_more_memory_or_files_than_a_short_one",
    "test_survival.py::test_sigkill_at_any_moment_leaves_a_dump_that_is_right_as_far_as_it_goes",
    "test_what_pages_state.py::test_the_page_of_harm_shows_its_modules_and_blames_no_quantised_weight",
}
"""The files and tests that take more than some seconds. `./test.sh` leaves them to `./test.sh --all`."""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """It runs first, so that `-m` sees the marker."""
    for item in items:
        if item.path.name in SLOW or f"{item.path.name}::{item.originalname}" in SLOW:
            item.add_marker(pytest.mark.slow)


@dataclass
class Ran:
    status: int
    out: str
    err: str
    json: dict | None


@pytest.fixture
def probe(tmp_path):
    """Runs the real command, and reads its JSON where it has one."""

    def run(command, *arguments):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        extra = ["--json", report] if command in WITH_JSON else []
        words = [sys.executable, "-m", "precision_probe", command, *map(str, [*arguments, *extra])]
        done = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=tmp_path, timeout=300
        )
        assert "panicked" not in done.stderr
        return Ran(
            done.returncode, done.stdout, done.stderr, json.loads(report.read_text()) if report.exists() else None
        )

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def browser():
    """Chromium, or the Firefox that the variable FIREFOX names."""
    with sync_playwright() as playwright:
        if firefox := os.environ.get("FIREFOX"):
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=shutil.which(firefox))
        else:
            program = shutil.which("chromium") or shutil.which("chromium-browser")
            assert program, "these tests need Chromium on the PATH"
            yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a file or a URL. The test fails on a console error, a dialog, or a request to anywhere else."""
    context, troubles = browser.new_context(viewport={"width": 1400, "height": 900}), []

    def open_page(where, fragment=""):
        url, page = where if where.startswith("http") else (tmp_path / where).as_uri(), context.new_page()
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: troubles.append(dialog))
        page.on("request", lambda request: request.url.startswith(url) or troubles.append(request.url))
        page.goto(url + fragment)
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    context.close()
    assert troubles == []
