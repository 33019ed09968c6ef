"""Collectives, launchers, and jobs that fail."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from jobs import MPIRUN, all_passed, by_variables, free_port, job, outcome, outcomes, scenario, started
from oracle import BUILD, command, report

pytestmark = pytest.mark.unsanitized


@pytest.mark.parametrize("size", [2, 3, pytest.param(4, marks=pytest.mark.repeat)])
@pytest.mark.parametrize("backend", ["gloo", "mpi", "ucc"])
def test_every_collective(tmp_path, backend, size):
    all_passed(job(scenario("collectives"), tmp_path, size, backend), size)
    assert not any(tmp_path.iterdir())


def test_the_cpp_interface(tmp_path):
    for status, output in job([BUILD / "tests/ranks"], tmp_path, 3):
        assert status == 0 and "[  PASSED  ] 6 tests" in output, output


def test_the_command_lists_the_back_ends():
    assert {"gloo", "mpi", "ucc"} <= set(report("config")["optional_parts"])


def test_misuse_is_refused_and_leaves_the_job_whole(tmp_path):
    all_passed(job(scenario("misuse"), tmp_path, 2), 2)


@pytest.mark.parametrize("options", [["--standalone"], ["--master-addr=127.0.0.1", "--master-port={}"]])
def test_torchrun(tmp_path, options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    launcher += [option.format(free_port()) for option in options]
    output = all_passed(outcomes([*launcher, *scenario("hello", "env://", 120, 2)], tmp_path, [{}]), 2)
    assert output.count("rank 1 of 2 on gloo") == 2


def test_mpirun_needs_no_address_for_gloo(tmp_path):
    output = all_passed(outcomes([*MPIRUN, "-n", "3", *scenario("hello")], tmp_path, [{}]), 3)
    assert "rank 2 of 3 on gloo" in output


def test_the_variables_of_srun(tmp_path):
    common = {
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_NTASKS": 9,
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_NODELIST": "127.0.0.[1-2,7],other",
    }
    all_passed(outcomes(scenario("hello"), tmp_path, [common | {"SLURM_PROCID": rank} for rank in (0, 1)]), 2)


@pytest.mark.parametrize("method", ["tcp://localhost:{port}", "file://{folder}/meet"])
def test_jobs_in_turn_at_one_place(tmp_path, method):
    place = method.format(port=free_port(), folder=tmp_path)
    for size in (3, 2):
        variables = [{"RANK": rank, "WORLD_SIZE": size} for rank in range(size)]
        output = all_passed(outcomes(scenario("hello", place, 120, 3), tmp_path, variables), size)
    assert f"with {max(report('config')['threads'] // 2, 1)} threads" in output


@pytest.mark.parametrize(
    ("variables", "method", "message"),
    [
        ([{}], "env://", "does not know its rank"),
        ([{"RANK": "x", "WORLD_SIZE": 2}], "env://", "RANK is 'x', but must be a whole number"),
        ([{"RANK": 2, "WORLD_SIZE": 2}], "env://", "the rank is 2 and the world size 2"),
        ([{"RANK": 0, "WORLD_SIZE": 2}], "env://", "MASTER_ADDR is not set"),
        ([{"RANK": 0, "WORLD_SIZE": 2}], "tcp://localhost:99999", "the port is 99999"),
        ([{"RANK": 0, "WORLD_SIZE": 2}], "file://notes.txt", "this file holds something else"),
        ([{"RANK": 1, "WORLD_SIZE": 2, "BACKEND": "mpi"}], "env://", "MPI has it as rank 0 of 1"),
        ([0, 1], "env://", "ranks 2 and 3 did not join the job of 4 ranks within 4"),
        ([1], "env://", "rank 0 did not join the job of 4 ranks within 4"),
    ],
)
def test_a_job_that_cannot_start(tmp_path, variables, method, message):
    (tmp_path / "notes.txt").write_text("mine")
    variables = by_variables(4, variables) if isinstance(variables[0], int) else variables
    for status, output in outcomes(scenario("hello", method, 4), tmp_path, variables):
        assert status == 1 and message in output, output
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_ranks_that_disagree_on_their_number(tmp_path):
    first, second = by_variables(2)
    for status, output in outcomes(scenario("hello"), tmp_path, [first, second | {"WORLD_SIZE": 3}]):
        assert status == 1 and "the world size is 3 on rank 1, but 2 on rank 0" in output, output


# What a rank does, the time-out, what the others are told, and what `taper flight` then says.
FAULTS = {
    "SIGKILL": (120, "Rank 2 has died", "missing_dump", "Rank 2 "),
    "SIGTERM": (120, "Rank 2 has died", None, "Rank 2 "),
    "SIGSEGV": (120, "Rank 2 has died", None, "Rank 2 ended by SIGSEGV"),
    "raise": (
        120,
        "on rank 2, the program raised ValueError: a bad batch",
        None,
        "Rank 2 failed (the program raised",
    ),
    "leave": (
        120,
        "Rank 2 has left the job",
        "missing_call",
        "Rank 2 left the job without calling all_reduce #5 in group 1",
    ),
    "sleep": (
        3,
        "timed out after 3 s, as rank 2 has not called it",
        "missing_call",
        "Rank 2 never called all_reduce #5",
    ),
    "subgroup": (
        3,
        "all_reduce #1 in group 2 (ranks 1 and 2) failed: it timed out",
        "missing_call",
        "Rank 2 never called all_reduce #1 in group 2",
    ),
    "operation": (
        120,
        "rank 2 called broadcast of 6 float32 from rank 0, but ranks 0 and 1 called all_reduce",
        "different_operation",
        "Rank 2 called broadcast as collective #5",
    ),
    "size": (
        120,
        "rank 2 called all_reduce of 5 float32",
        "different_size",
        "with float32 [5], but ranks 0 and 1 did so with float32 [6]",
    ),
    "dtype": (120, "rank 2 called all_reduce of 6 int32", "different_dtype", "with int32 [6], but"),
    "root": (
        120,
        "rank 2 called broadcast of 6 float32 from rank 1",
        "different_argument",
        "from rank 1, but ranks 0 and 1 did so from rank 0",
    ),
    "all_to_all": (120, "rank 2 sends", "different_size", "rank 2 sends"),
    "message": (
        120,
        "rank 2 sent 7 float32, but rank 0 expects 6 float32",
        "different_size",
        "Rank 2 sent float32 [7] to rank 0",
    ),
    "no-message": (3, "rank 2 has not sent it", "missing_call", "Rank 2 never called the send to rank 0"),
}


@pytest.mark.parametrize(
    ("backend", "fault"),
    [
        *(("gloo", name) for name in FAULTS),
        *(("mpi", name) for name in ("SIGKILL", "raise", "leave", "sleep", "size", "message")),
        *(("ucc", name) for name in ("SIGKILL", "SIGSEGV", "raise", "leave", "sleep")),
    ],
)
def test_a_fault_ends_the_job_and_is_explained(tmp_path, backend, fault):
    seconds, error, kind, sentence = FAULTS[fault]
    results = job(scenario("fault", fault, 2, seconds), tmp_path, 3, backend)
    for status, output in results[:2]:
        assert status != 0, output
        # mpirun ends the other ranks as soon as one is killed.
        assert (backend, fault) == ("mpi", "SIGKILL") or (error in output and "taper flight " in output), (
            output
        )
    verdict = report("flight", tmp_path)
    assert sentence in verdict["summary"] and kind in (None, verdict["kind"]), verdict
    assert verdict["ranks"] == ([0, 2] if fault == "message" else [2])
    assert command("flight", tmp_path).stdout.splitlines()[0] == verdict["summary"]
    if kind not in (None, "missing_dump"):
        assert verdict["site"].split("/")[-1].startswith("ranks.py:") and verdict["site"].endswith(
            ", in fault"
        )


def test_a_rank_that_leaves_a_failing_job_opens_no_fence_in_mpirun(tmp_path):
    """mpirun can deadlock if it ends a job while a rank waits in the fence of MPI_Finalize. That is too rare
    to wait for, so this reads from mpirun's log that all three ranks came to each fence."""
    launch = [*MPIRUN, "-n", "3", *scenario("fault", "leave", 2)]
    ((status, output),) = outcomes(
        launch, tmp_path, [{"BACKEND": "mpi", "PMIX_MCA_pmix_server_fence_verbose": 2}]
    )
    assert status != 0 and "Rank 2 has left the job" in output, output
    assert output.count("recvd FENCE") == 3 * output.count("fence LOCALLY complete") > 0, output


def test_the_program_may_start_and_finalize_mpi_itself(tmp_path):
    all_passed(job(scenario("own_mpi"), tmp_path, 3, "mpi"), 3)


@pytest.mark.parametrize(
    ("kind", "size", "purpose"),
    [
        ("size", 4, ""),
        ("all_to_all", 2, ""),
        ("message", 2, ""),
        ("buffers", 2, "DistributedDataParallel's buffer broadcast"),
        ("gradients", 2, "DistributedDataParallel's gradient reduction"),
    ],
)
def test_without_a_majority_each_side_has_its_site(tmp_path, kind, size, purpose):
    outputs = [output.splitlines()[-1] for _, output in job(scenario("disagreement", kind), tmp_path, size)]
    verdict, text = report("flight", tmp_path), command("flight", tmp_path).stdout
    lower, upper = verdict["sides"]
    assert (lower["ranks"] + upper["ranks"], len(lower["ranks"])) == (list(range(size)), size // 2)
    assert lower["site"].endswith(", in lower") and upper["site"].endswith(", in upper")
    assert (lower["purpose"], upper["purpose"]) == (purpose, "")
    assert verdict["ranks"] == ([0, 1] if kind == "message" else [])
    for said in (*outputs, "\n".join(text.splitlines()[:3])):
        assert all(side["site"].split("/")[-1] in said for side in (lower, upper)) and purpose in said, said
        assert kind in ("all_to_all", "message") or "no majority" in said


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_a_paused_rank(tmp_path, backend):
    words = scenario("fault", "SIGSTOP", 2, 3)
    launch = (
        (words, tmp_path, by_variables(3))
        if backend == "gloo"
        else ([*MPIRUN, "-n", "3", *words], tmp_path, [{"BACKEND": "mpi"}])
    )
    with started(*launch) as processes:
        for status, output in map(outcome, processes[:2]):
            assert status != 0 and "as rank 2 has not called it. Rank 2 does not answer" in output, output
        verdict = report("flight", tmp_path)
    assert verdict["ranks"] == [2] and "all_reduce #5" in verdict["summary"], verdict


def test_a_dump_that_cannot_be_written_does_not_hide_the_cause(tmp_path):
    (tmp_path / "taper-flight").touch()
    for status, output in job(scenario("fault", "size", 2), tmp_path, 3):
        assert status == 1 and "rank 2 called all_reduce of 5" in output, output
        assert "could not be dumped" in output and "Not a directory" in output, output


def test_ctrl_c_ends_a_wait(tmp_path):
    with started(scenario("fault", "no-message", 2), tmp_path, by_variables(3)) as processes:
        dumps = tmp_path / "taper-flight"
        while not any('"gloo:recv' in path.read_text() for path in dumps.glob("*/rank_0.json")):
            assert processes[0].poll() is None
            caught = int(
                Path(f"/proc/{processes[0].pid}/status").read_text().split("SigCgt:")[1].split()[0], 16
            )
            if caught >> (signal.SIGUSR1 - 1) & 1:
                processes[0].send_signal(signal.SIGUSR1)
            time.sleep(0.1)
        processes[0].send_signal(signal.SIGINT)
        results = [outcome(process) for process in processes]
    assert all(status != 0 and "KeyboardInterrupt" in output for status, output in results), results


def test_the_ring_and_where_it_is_dumped(tmp_path):
    variables = [
        own | {"TORCH_FR_BUFFER_SIZE": 3, "TORCH_FR_DUMP_TEMP_FILE": 'a "b"/trace_'}
        for own in by_variables(2)
    ]
    output = all_passed(outcomes(scenario("dump_on_request"), tmp_path, variables), 2)
    paths = [tmp_path / f'a "b"/trace_{rank}' for rank in (0, 1)]
    first, second = (json.loads(path.read_text()) for path in paths)
    assert str(paths[0]) in output and (first["reason"], second["reason"]) == ("a request", "SIGUSR1")
    assert [entry["collective_seq_id"] for entry in first["entries"]] == [5, 6, 7]
    expected = {
        "profiling_name": "gloo:all_reduce",
        "detail": "by max",
        "input_sizes": [[2, 3]],
        "input_dtypes": ["BFloat16"],
        "state": "completed",
    }
    assert expected.items() <= second["entries"][-1].items()
    assert second["entries"][-1]["frames"][0]["name"] == "dump_on_request"
    assert not report("flight", *paths)["stalled"]
