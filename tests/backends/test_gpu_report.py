"""The one command for a GPU must not die of a typo on its first real run."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import gpu_jobs
import gpu_report
import gpu_tables
import targets
from gpu_jobs import Job
from gpu_report import Setting, Stage

MACHINE = {"GPU": "1 x a card", "compute capability": "8.9"}


def python(name, code, **options):
    return Job(name, [[sys.executable, "-c", code]], **options)


def report_of(monkeypatch, folder, stages, *arguments):
    monkeypatch.setattr(gpu_report, "describe_machine", lambda: MACHINE)
    stages = {name: Stage(lambda _, jobs=jobs: jobs, 1) for name, jobs in stages.items()}
    monkeypatch.setattr(gpu_report, "STAGES", stages)
    return gpu_report.main(["--out", str(folder), *arguments]), (folder / "report.md").read_text()


def test_a_failing_stage_hides_no_other(monkeypatch, tmp_path):
    stages = {
        "first": [python("crash", "raise SystemExit('the cause')"), Job("missing", [["no-such-program"]])],
        "second": [python("idle", "print('9 skipped')"), python("lacking", "", skip="no tool")],
        "last": [python("good", "print('3 passed')")],
    }
    status, report = report_of(monkeypatch, tmp_path, stages)
    assert status == 1 and "1 x a card" in report and "the cause" in report
    for row in "crash | failed", "missing | failed", "idle | failed", "lacking | skipped", "good | passed":
        assert row in report


def test_it_ends_with_the_claims(monkeypatch, tmp_path):
    """Each gain is over the faster peer of its kind."""
    peers = {"broadcast": 0.021, "loop": 0.03, "torch.compile": 0.009, "torch.compile, sigmoid": 0.004}
    races = {
        "test_shared[step]": {"seconds": {"triton": 0.001, **peers}, "peak_bytes": {"triton": 7e6}},
        "test_graph_replay[step]": {"seconds": {"native": 0.002, "native, CUDA graph": 0.0005}},
    }
    saved = {"benchmarks": [{"name": name, "extra_info": race} for name, race in races.items()]}
    (tmp_path / "float32.json").write_text(json.dumps(saved))
    printed = "print('..=== Table 6, and the claims ===\\n| Vanilla-TAE | 1.5 |\\n\\n  [100%]\\n8 passed')"
    _, report = report_of(monkeypatch, tmp_path, {"table6": [python("all", printed)], "float32": []})
    assert "| `test_shared[step]` | triton | 1.000 | 7 |" in report
    assert "| float32 | shared | triton | 1.000 | 21.0x, met | 4.0x, MISSED |" in report
    assert "| float32 | step | native | 2.000 | 0.500 |" in report
    assert report.endswith("## Table 6, and the claims\n\n| Vanilla-TAE | 1.5 |\n")


def test_a_stage_runs_singly(monkeypatch, tmp_path):
    stages = {"bad": [python("crash", "1 / 0")], "good": [python("fine", "print('1 passed')")]}
    status, report = report_of(monkeypatch, tmp_path, stages, "good")
    assert status == 0 and "fine | passed" in report and "crash" not in report


def test_a_job_that_hangs_is_ended(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_jobs, "GRACE_SECONDS", 0.1)
    deaf = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    status, report = report_of(monkeypatch, tmp_path, {"only": [python("hang", deaf)]}, "--seconds", "0.6")
    assert status == 1 and "hang | timed out" in report


def test_it_refuses_to_pass_without_a_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit):
        gpu_report.main(["--out", str(tmp_path)])
    assert "sees no GPU: {'torch': '2." in capsys.readouterr().err


def selections(jobs, *files):
    """All tests, and those of each job. A rehearsal selects others, so a real run's are tried on one collection."""
    from _pytest.mark.expression import Expression

    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *files]
    listing = subprocess.run(command, cwd=gpu_jobs.ROOT, capture_output=True, text=True, check=True)
    tests = [line for line in listing.stdout.splitlines() if "::" in line]

    def selected(command, test):
        named = test.startswith(tuple(word for word in command if word.startswith(("tests/", "bench/"))))
        return named and Expression.compile(command[-1]).evaluate(test.__contains__)

    commands = [job.commands[0] for job in jobs if "-k" in job.commands[0]]
    return tests, [[test for test in tests if selected(command, test)] for command in commands]


def test_the_real_jobs_select_every_gpu_test_once(tmp_path):
    setting = Setting(tmp_path, False, MACHINE, 16)
    assert setting.targets == [target.name for target in targets.GPU_CODE if target.device == "cuda"]
    jobs = gpu_report.parity(setting) + gpu_report.context(setting) + gpu_report.classifier(setting)
    tests, chosen = selections(jobs, "tests/layer", "tests/backends", "tests/classify")
    assert all(chosen)
    assert sorted(test for each in chosen for test in each) == sorted(test for test in tests if "-gpu" in test)


def test_each_timed_benchmark_is_warmed_up_once(tmp_path):
    setting = Setting(tmp_path, False, MACHINE, 16)
    timed = [job for stage in ("bfloat16", "float32", "table6") for job in gpu_report.STAGES[stage].make_jobs(setting)]
    files = [f"bench/layer/test_{name}.py" for name in ("encoder", "layouts", "gpu_head")]
    files.append("bench/table6/test_table6.py")
    _, chosen = selections(timed + gpu_report.warm_up(setting), *files)
    assert all(chosen)
    timed, warmed = (sorted(test for each in part for test in each) for part in (chosen[:3], chosen[3:]))
    assert timed == warmed
    assert all(any(name in test for test in timed) for name in [*gpu_tables.STEPS.values(), "test_graph_replay[step]"])


@pytest.mark.slow
def test_a_whole_rehearsal_passes(tmp_path):
    if not shutil.which("nvcc", path=gpu_jobs.PROGRAMS):
        pytest.skip("needs nvcc")
    command = [sys.executable, gpu_report.__file__, "--rehearse", "--out", tmp_path, "--seconds", "3600"]
    status = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode
    report = (tmp_path / "report.md").read_text()
    assert status == 0 and "A rehearsal" in report and "| `test_shared[step]` |" in report, report
    assert all(f"| {stage}: " in report for stage in gpu_report.STAGES)
