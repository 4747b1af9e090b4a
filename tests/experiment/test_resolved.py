"""A result folder can be run again from anywhere."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import collsim


def outputs(folder):
    with np.load(folder / "outputs.npz") as arrays:
        return arrays["out0"]


@pytest.mark.parametrize("name", ["generated_inputs", "custom_call"])
def test_a_run_gives_the_same_values_again(cli, configs, tmp_path, name):
    shutil.copytree(configs, tmp_path / "own")
    cli("run", f"own/{name}.yaml", "--seed", 5, "--out", "deep/a", "--allow-plugins")
    cli("run", "deep/a/resolved.yaml", "--out", "b", "--allow-plugins")
    assert_array_equal(outputs(tmp_path / "b"), outputs(tmp_path / "deep/a"))
    versions = json.loads((tmp_path / "b" / "versions.json").read_text())
    assert versions["libraries"]["numpy"] == np.__version__


def test_a_program_and_arrays_from_memory(cli, configs, tmp_path):
    program = collsim.parse((configs / "programs" / "tuple_reducer.hlo").read_text())
    x = np.random.default_rng(0).random((4, 4, 8), np.float32)
    result = collsim.run(program, [x], algorithm="ring", out=tmp_path / "a")
    assert "inputs.npz" in cli("run", "a/resolved.yaml", status=2).stderr  # and no seeded stand-in
    np.savez(tmp_path / "a" / "inputs.npz", in0=x)
    cli("run", "a/resolved.yaml", "--out", "b")
    assert_array_equal(outputs(tmp_path / "b"), result.outputs[0])


def test_a_prediction_keeps_its_system(cli, configs, tmp_path):
    (tmp_path / "s.yaml").write_text("base: a100\nnic_gbit_s: 25")
    program = configs / "programs" / "data_parallel_mlp.hlo"
    first = cli("predict", program, "--system", "s.yaml", "--out", "a", "--json").stdout
    (tmp_path / "s.yaml").unlink()
    second = cli("predict", "a/resolved.yaml", "--json").stdout
    assert json.loads(second)["predicted"] == json.loads(first)["predicted"]


@pytest.fixture
def project(configs, tmp_path):
    """A name that the comment in `resolved.yaml` must quote."""
    return shutil.copytree(configs, tmp_path / 'my "café" #1')


def test_a_project_that_was_moved_with_its_result_runs_again(cli, project, tmp_path):
    cli("run", project / "custom_call.yaml", "--out", project / "first", "--allow-plugins")
    words = ["--expect", project / "first/outputs.npz", "--allow-plugins"]
    cli("run", project / "custom_call.yaml", "--out", project / "deep/a", *words)
    (tmp_path / "far").mkdir()
    moved = project.rename(tmp_path / "far/away")

    cli("report", "far/away/deep/a")
    done = cli("run", "far/away/deep/a/resolved.yaml", "--out", "b", "--allow-plugins")

    gone = project / "first/outputs.npz"
    assert done.stderr.count(f"warning: {gone} is gone, so {moved / 'first'}") == 1
    assert_array_equal(outputs(tmp_path / "b"), outputs(moved / "first"))
    assert json.loads((tmp_path / "b/result.json").read_text())["comparison"]["compared"]


def test_a_result_behind_a_link_can_be_copied_with_its_project(cli, project, tmp_path):
    (tmp_path / "scratch/deep").mkdir(parents=True)
    (project / "results").symlink_to(tmp_path / "scratch/deep")
    cli("run", project / "programs/tuple_reducer.hlo", "--out", project / "results/a")
    shutil.copytree(project, tmp_path / "copy")
    shutil.rmtree(project)

    cli("run", "copy/results/a/resolved.yaml", "--expect", "copy/results/a/outputs.npz")


def test_a_result_that_was_moved_alone_keeps_its_program_and_takes_no_other(cli, project, tmp_path):
    program = project / "programs/tuple_reducer.hlo"
    cli("run", program, "--out", project / "a")
    (project / "a").rename(tmp_path / "a")
    (tmp_path / "programs").mkdir()
    (tmp_path / "programs" / program.name).write_text("another file of that name")
    cli("run", "a/resolved.yaml", "--expect", "a/outputs.npz")

    shutil.rmtree(tmp_path / "programs")
    program.rename(tmp_path / "a" / program.name)
    cli("report", "a")
    assert str(program) in cli("run", "a/resolved.yaml", status=2).stderr


@pytest.mark.parametrize(
    "keys",
    [
        "system: s.yaml\nsweep: {algorithm: [ring, tree]}",
        "sweep: {system: [s.yaml, {base: s.yaml, nic_gbit_s: 50}]}",
        "system: h100\nsweep: {system.base: [s.yaml, a100]}",
    ],
)
def test_a_sweep_that_was_moved_finds_its_systems(keys, cli, project, tmp_path):
    (project / "s.yaml").write_text("base: a100\nnic_gbit_s: 25")
    (project / "e.yaml").write_text(f"program: programs/data_parallel_mlp.hlo\n{keys}")
    cli("predict", project / "e.yaml", "--out", project / "a")
    moved = project.rename(tmp_path / "moved")

    cli("predict", "moved/a/resolved.yaml", "--out", "b")

    first, second = (
        json.loads((at / "result.json").read_text()) for at in (moved / "a", tmp_path / "b")
    )
    assert [row["predicted_seconds"] for row in second["rows"]] == [
        row["predicted_seconds"] for row in first["rows"]
    ]
    assert str(moved / "s.yaml") in (tmp_path / "b/resolved.yaml").read_text()
