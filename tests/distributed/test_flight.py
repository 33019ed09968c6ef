"""`taper flight` on PyTorch's dumps, real and simulated. test_distributed.py has Taper's own."""

import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.flight_recorder import fr_trace

import pytorch_dumps
from oracle import COMMAND, command, report
from simulated_dumps import Job

DATA = Path(__file__).parent.parent / "data"
KINDS = {
    "COLLECTIVE_TYPE_MISMATCH": "different_operation",
    "SIZE_OR_SYNTAX_MISMATCH": "different_size",
    "COLLECTIVE_DTYPE_MISMATCH": "different_dtype",
}


def torchfrtrace(folder, scratch):
    """Its first complaint, as a kind, a sequence number and ranks. It needs the groups that Gloo's dumps
    leave out."""
    scratch.mkdir()
    for path in folder.iterdir():
        dump = pickle.loads(path.read_bytes())
        if "" in dump["pg_config"]:
            groups = {"0": ("default_pg", [0, 1, 2]), "1": ("undefined", [1, 2])}
            rank = int(path.name[-1])
            dump["pg_config"] = {
                name: {"name": name, "desc": desc, "ranks": str(ranks)}
                for name, (desc, ranks) in groups.items()
                if rank in ranks
            }
        (scratch / path.name).write_bytes(pickle.dumps(dump))
    arguments = fr_trace.JobConfig().parse_args([str(scratch)])
    details, version = fr_trace.read_dir(arguments)
    try:
        database = fr_trace.build_db(dict(sorted(details.items())), arguments, version)
    except AssertionError as error:
        assert "Missing dump files from ranks {2}" in str(error)
        return "missing_dump", None, [2]
    for each in database.collectives:
        if each.missing_ranks:
            return "missing_call", each.collective_seq_id, sorted(each.missing_ranks)
        if each.input_numel != each.output_numel:
            return "different_size", each.collective_seq_id, []
        if not each.pass_check:
            (odd,) = each.mismatch_collectives.values()
            return (
                KINDS[odd.type_of_mismatch.state.name],
                each.collective_seq_id,
                sorted(each.mismatch_collectives),
            )
    return "none", None, []


def brief(verdict):
    return (
        verdict["kind"],
        None if verdict["kind"] == "missing_dump" else verdict.get("sequence"),
        verdict["ranks"],
    )


def test_it_agrees_with_torchfrtrace_on_real_dumps(tmp_path):
    subprocess.run([sys.executable, pytorch_dumps.__file__, tmp_path], check=True, timeout=600)
    found = {}
    for case in pytorch_dumps.CASES:
        verdict = report("flight", tmp_path / case / "pickle")
        assert brief(verdict) == torchfrtrace(tmp_path / case / "pickle", tmp_path / case / "repaired"), case
        assert verdict["summary"] == report("flight", tmp_path / case / "json")["summary"]
        assert case == "healthy" or "pytorch_dumps.py:" in verdict["site"]
        found[case] = brief(verdict)
    assert found == {
        "healthy": ("none", None, []),
        "missing": ("missing_call", 22, [2]),
        "operation": ("different_operation", 22, [2]),
        "size": ("different_size", 22, [2]),
        "dtype": ("different_dtype", 22, [2]),
        "wrapped": ("missing_call", 22, [2]),
        "subgroup": ("missing_call", 5, [2]),
        "all_to_all": ("different_size", 22, []),
        "killed": ("missing_dump", None, [2]),
    }


ALL, OPEN = range(4), {"state": "started"}


def begun():
    job = Job(4)
    job.groups |= {"1": [0, 2], "2": [1, 2, 3]}
    for _ in range(10):
        job.call(ALL).call([0, 2], "_all_gather_base", group="1", output_sizes=[[16]]).call(
            [1, 2, 3], "broadcast", group="2"
        )
    return job


def uneven(job, extra):
    for rank in ALL:
        job.call([rank], "all_to_all", input_sizes=[[rank + extra * (rank == 1)]], output_sizes=[[3 - rank]])
    return job


CASES = {
    "No stall": lambda job: (
        uneven(job, 0)
        .call(ALL, "all_reduce_barrier")
        .call([0], "gather", output_sizes=[[4, 8]])
        .call([1, 2, 3], "gather", output_sizes=[])
    ),
    "No stall:": lambda job: (
        job.call([0], "send 0->1", group="1")
        .call([2], "recv 1<-0", group="1")
        .call([0], "all_gather_v", 1)
        .call([1, 2, 3], "all_gather_v")
    ),
    "Rank 3 never called all_reduce_barrier #11, for which ranks 0-2 wait.": lambda job: job.call(
        [0, 1, 2], "all_reduce_barrier", **OPEN
    ),
    "Rank 0 called all_reduce_barrier as collective #11, but ranks 1-3 called all_reduce.": lambda job: (
        job.call([0], "all_reduce_barrier", **OPEN).call([1, 2, 3], **OPEN)
    ),
    "Rank 1 called all_reduce #11 with float32 [9], but ranks 0, 2 and 3 did so with": lambda job: (
        job.call([1], size=9).call([0, 2, 3]).call([0], **OPEN)
    ),
    "Rank 1 called all_reduce #11 with float32 [2, 4], but": lambda job: job.call(
        [1], input_sizes=[[2, 4]]
    ).call([0, 2, 3]),
    "Rank 3 called broadcast #11 in group 2 (ranks 1-3) with bfloat16 [8]": lambda job: job.call(
        [3], "broadcast", group="2", input_dtypes=["BFloat16"]
    ).call([1, 2], "broadcast", group="2"),
    "In all_to_all #11, the ranks send 11 elements in all, but expect 6.": lambda job: uneven(job, 5),
    # Ranks 0 and 2 are missing from other calls only because they wait.
    "Rank 3 never called all_reduce #11 in group 2": lambda job: job.call([1, 2], group="2", **OPEN).call(
        [0], group="1", **OPEN
    ),
    "Rank 2 never called all_reduce #11 in group 1 (ranks 0 and 2), for which rank 0 waits. "
    "Rank 2 waits in barrier #11 instead.": lambda job: job.call([0], group="1", **OPEN).call(
        [1, 2, 3], "barrier", **OPEN
    ),
    "Rank 2 never called the recv from rank 0 in group 1": lambda job: job.call(
        [0], "send 0->1", group="1", **OPEN
    ),
    "Rank 1 sent float32 [3] to rank 3, which expected float32 [8].": lambda job: job.call(
        [1], "send 1->3", 3, **OPEN
    ).call([3], "recv 3<-1", **OPEN),
    "All ranks called all_reduce #11 with matching arguments, "
    "but it has not started on rank 1.": lambda job: job.call([0, 2, 3], **OPEN).call([1], state="scheduled"),
    "All ranks called all_reduce #11 with matching arguments, but it has not completed.": lambda job: (
        job.call(ALL, **OPEN)
    ),
}


@pytest.mark.parametrize("ring", [2000, 7])
@pytest.mark.parametrize("sentence", CASES)
def test_simulated_jobs(tmp_path, sentence, ring):
    job = CASES[sentence](begun())
    for as_json in (False, True):
        assert command("flight", job.write(tmp_path, ring, as_json)).stdout.startswith(sentence)


def frames(line, *inside):
    """A call at that line of train.py, made inside those files and functions of PyTorch's."""
    own = [{"filename": f"/site-packages/torch/{file}", "name": name, "line": 1} for file, name in inside]
    return {"frames": [*own, {"filename": "train.py", "name": "step", "line": line}], **OPEN}


@pytest.mark.parametrize("parties", [[[0], [1]], [[0, 1], [2, 3]], [[0, 3], [1], [2]]])
def test_without_a_majority_no_rank_is_blamed(tmp_path, parties):
    job = Job(sum(map(len, parties)))
    for line, ranks in enumerate(parties):
        job.call(ranks, size=line + 1, **frames(line))
    verdict = report("flight", job.write(tmp_path))
    assert (verdict["kind"], verdict["ranks"], verdict["site"]) == ("different_size", [], "")
    assert [(side["ranks"], side["site"]) for side in verdict["sides"]] == [
        (ranks, f"train.py:{line}, in step") for line, ranks in enumerate(parties)
    ]


def test_two_ranks_that_wait_for_each_other(tmp_path):
    job = Job(2)
    job.groups["1"] = [0, 1]
    job.call([0], **frames(1)).call([1], group="1", **frames(2)).write(tmp_path)
    assert report("flight", tmp_path)["ranks"] == []
    text = command("flight", tmp_path).stdout
    assert "rank 0 is at train.py:1," in text and "rank 1 is at train.py:2," in text


@pytest.mark.parametrize(
    ("name", "inside", "purpose"),
    [
        ("broadcast", [("nn/parallel/distributed.py", "_sync_buffers")], "buffer broadcast"),
        ("all_reduce", [("autograd/graph.py", "_engine_run_backward")], "gradient reduction"),
        ("all_reduce", [("distributed/distributed_c10d.py", "all_reduce"), ("autograd/graph.py", "f")], ""),
    ],
)
def test_pytorchs_frames_tell_a_call_of_ddps(tmp_path, name, inside, purpose):
    Job(3).call([0, 1], name, **frames(7, *inside)).write(tmp_path)
    verdict = report("flight", tmp_path)
    assert verdict["ranks"] == [2]
    assert verdict["purpose"] == (purpose and f"DistributedDataParallel's {purpose}")


@pytest.mark.parametrize("seed", range(12))
def test_one_wrong_call_is_found_among_many(tmp_path, seed):
    draw = random.Random(seed)
    job = Job(size := draw.randint(4, 12))
    job.groups |= {str(i): sorted(draw.sample(range(size), draw.randint(3, size))) for i in range(1, 4)}
    for _ in range(200):
        group = draw.choice(list(job.groups))
        job.call(
            job.groups[group], draw.choice(["all_reduce", "broadcast", "reduce"]), draw.randint(1, 5), group
        )
    odd = draw.choice(job.groups[group])
    job.call(set(job.groups[group]) - {odd}, group=group, **OPEN)
    kind, change = [
        ("missing_call", None),
        ("different_operation", {"name": "reduce"}),
        ("different_size", {"size": 9}),
        ("missing_dump", None),
    ][seed % 4]
    if change:
        job.call([odd], group=group, **OPEN, **change)
    # The ranks outside the group go on, until they need one inside.
    job.call(set(range(size)) - set(job.groups[group]), "barrier", **OPEN)
    folder = job.write(tmp_path, draw.randint(3, 60), as_json=seed % 3 == 0)
    if kind == "missing_dump":
        (folder / f"trace_{odd}").unlink()
    verdict = report("flight", folder)
    assert (verdict["kind"], verdict["ranks"], verdict["group"]) == (kind, [odd], group), verdict
    assert verdict["site"] == "train.py:40, in step"


def test_dumps_of_version_1_open_and_the_latest_job_is_taken(tmp_path):
    expected = "Rank 2 called all_reduce #5 in group 1 (ranks 0-2) with float32 [5], "
    expected += "but ranks 0 and 1 did so with float32 [6]."
    assert report("flight", DATA / "flight-1")["summary"] == expected
    older = json.loads((DATA / "flight-1/rank_2.json").read_text()) | {
        "job": "older",
        "time_ns": 1,
        "entries": [],
    }
    (tmp_path / "rank_2.json").write_text(json.dumps(older))
    verdict = report("flight", tmp_path, DATA / "flight-1")
    assert verdict["summary"] == expected and "several jobs" in verdict["warnings"][0]
    (tmp_path / "rank_2.json").write_text(json.dumps(older | {"version": 2}))
    assert (
        "has version 2, and this release of Taper reads version 1"
        in command("flight", tmp_path, status=1).stderr
    )


def test_files_that_are_no_dumps(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "no such file" in command("flight", tmp_path / "absent", status=1).stderr
    assert "there is no dump here" in command("flight", tmp_path, status=1).stderr
    good = pickle.dumps({"entries": [], "pg_config": {}})
    for name, content, message in [
        ("trace_0", b"", "empty"),
        ("trace_0", b"[1]", "not the dump of a flight recorder"),
        ("trace_0", pickle.dumps({"entries": Runs()}), "'entries' must be a list"),
        ("trace_0", b'{"entries": [{"process_group": ["0"]}]}', "profiling_name"),
        ("trace", good, "must end in its rank"),
        ("trace_99999999999", good, "past the limit of 65536"),
    ]:
        (tmp_path / name).write_bytes(content)
        assert message in command("flight", tmp_path / name, status=1).stderr
    assert not (tmp_path / "ran").exists()


def test_a_damaged_dump_counts_as_missing_and_names_stay_text(tmp_path):
    folder = begun().call([0, 1, 3], '\x1b[2J"', **OPEN).write(tmp_path)
    whole = (folder / "trace_2").read_bytes()
    (folder / "trace_2").write_bytes(whole[:-50])
    result = command("flight", folder)
    assert result.stdout.startswith(
        'Rank 2 wrote no dump. It was probably killed or paused in or before ?[2J" #11'
    )
    assert "warning: " in result.stderr and report("flight", folder)["operation"] == '\x1b[2J"'
    draw = random.Random(0)
    for _ in range(60):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[draw.randrange(len(whole))] = draw.randrange(256)
        (folder / "trace_2").write_bytes(damaged)
        assert subprocess.run([COMMAND, "flight", folder], capture_output=True, timeout=60).returncode == 0
