"""The variables of launchers that run inside one another, as each sets them."""

import os

import pytest

from jobs import MPIRUN, all_passed, by_variables, outcomes, scenario

pytestmark = pytest.mark.unsanitized


def batch(tasks):
    """What sbatch gives its script, and all that this starts inherits."""
    job = {"SLURM_JOB_ID": os.getpid(), "SLURM_JOB_NODELIST": "127.0.0.[1-2]", "SLURM_NTASKS": tasks}
    return job | {"ENVIRONMENT": "BATCH", "SLURM_PROCID": 0}


def task(rank, size):
    step = {"SLURM_STEP_ID": 3, "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_STEP_NUM_TASKS": size}
    return batch(size) | step | {"SLURM_PROCID": rank}


def pmi(rank, size):
    return {"PMI_RANK": rank, "PMI_SIZE": size}


def hydra(rank):
    """MPICH's mpirun. Rank 0 is on its own node, and rank 1 under a daemon that srun started."""
    inherited = task(0, 1) if rank == 1 else batch(2)
    return inherited | pmi(rank, 2) | {"MPI_LOCALNRANKS": 1, "MASTER_ADDR": "127.0.0.1"}


LAUNCHES = {
    "srun --mpi=pmi2": lambda: [task(rank, 2) | pmi(rank, 2) for rank in range(2)],
    "srun --mpi=pmix": lambda: [task(rank, 2) | {"PMIX_RANK": rank} for rank in range(2)],
    "torchrun under srun --mpi=pmi2": lambda: [task(0, 1) | pmi(0, 1) | own for own in by_variables(2)],
    "mpirun on two nodes of an allocation": lambda: [hydra(rank) for rank in range(2)],
    "sbatch with one task": lambda: [batch(1)],
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_ranks_meet(tmp_path, name):
    variables = LAUNCHES[name]()
    all_passed(outcomes(scenario("hello", "env://", 30), tmp_path, variables), len(variables))


@pytest.mark.parametrize("hint", [{"SLURM_STEP_NUM_NODES": 1}, {"LOCAL_WORLD_SIZE": 2}])
def test_ranks_of_one_host_meet_on_the_loopback(tmp_path, hint):
    variables = [task(rank, 2) | hint | {"SLURM_STEP_NODELIST": "host.invalid"} for rank in range(2)]
    all_passed(outcomes(scenario("hello", "env://", 30), tmp_path, variables), 2)


def test_mpirun_is_not_taken_for_srun(tmp_path):
    """Open MPI would take over an allocation that it saw, so only its ranks get Slurm's variables."""
    inherited = task(0, 2) | {"SLURM_STEP_NODELIST": "elsewhere.invalid"}
    command = [*MPIRUN, "-n", "2", "env", *(f"{name}={value}" for name, value in inherited.items())]
    all_passed(outcomes([*command, *scenario("hello", "env://", 30)], tmp_path, [{}]), 2)


def test_sbatch_without_srun_does_not_wait_for_ranks(tmp_path):
    ((status, output),) = outcomes(scenario("hello", "env://", 30), tmp_path, [batch(4)])
    assert status == 1 and "Put srun before its command" in output, output
