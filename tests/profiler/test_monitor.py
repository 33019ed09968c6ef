"""`taper monitor`, on commands of known load."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from oracle import COMMAND, command

SAVED = Path(__file__).parent.parent / "data/monitor-1.jsonl"
MEGABYTE = 2**20
PRELUDE = """
import os, signal, sys, time
def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: sum(range(5000))
def child(work):
    if (pid := os.fork()) == 0:
        work()
        os._exit(0)
    return pid
"""


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arguments(script, *options):
    timing = "--interval", "0.05", "--window", "0.25"
    return ["monitor", *(options or timing), "-o", "log", "--", sys.executable, "-Sc", PRELUDE + script]


def log():
    return [json.loads(line) for line in Path("log").read_text().splitlines()]


def watch(script, *options, **more):
    command(*arguments(script, *options), **more)
    return log()


def total(lines, name):
    return sum(line[name]["mean"] * line["seconds"] for line in lines)


def highest(lines, name):
    return max(line[name]["max"] for line in lines)


@contextlib.contextmanager
def started(script, *options):
    """The monitor's process, once the script has printed a line."""
    with subprocess.Popen(
        [COMMAND, *arguments(script, *options)], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.terminate()


# Each burns 1.2 seconds. The children that nobody waits for stay to be seen, as their time reaches no one.
@pytest.mark.parametrize(
    "script",
    [
        "burn(1.2)",
        "pids = [child(lambda: burn(0.4)) for _ in range(2)]; burn(0.4); [os.waitpid(p, 0) for p in pids]",
        "for _ in range(60): os.waitpid(child(lambda: burn(0.02)), 0)",
        "r, w = os.pipe(); child(lambda: (os.setsid(), child(lambda: burn(1.2))))\n"
        "os.close(w); os.read(r, 1); time.sleep(0.2)",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "r, w = os.pipe(); child(lambda: (burn(0.6), time.sleep(0.3)))\n"
        "os.close(w); os.read(r, 1); time.sleep(0.2); burn(0.6)",
    ],
    ids=["one", "children", "short-lived", "daemon", "unwaited"],
)
def test_cpu(script):
    assert 1.15 < total(watch(script), "cpu_percent") / 100 < 1.45


def test_the_mean_and_the_maximum_of_a_burst():
    (line,) = watch("time.sleep(0.7); burn(0.5); time.sleep(0.7)", "--interval", "0.2", "--window", "100")
    cpu = line["cpu_percent"]
    assert 0.48 < cpu["mean"] / 100 * line["seconds"] < 0.65 and cpu["mean"] < cpu["max"] <= 115
    assert (
        line["samples"] == pytest.approx(line["seconds"] / 0.2, abs=2)
        and abs(line["time"] - time.time()) < 60
    )


def test_memory_that_is_shared_counts_once_in_the_proportional_size():
    script = "block = b'x' * 2**26; pids = [child(lambda: time.sleep(3)) for _ in range(2)]\n"
    script += "[os.waitpid(p, 0) for p in pids]"
    lines = watch(script)
    assert (highest(lines, "processes"), highest(lines, "threads")) == (3, 3)
    assert 3 * 64 < highest(lines, "rss_bytes") / MEGABYTE < 3 * 80
    assert 60 < min(line["pss_bytes"]["mean"] for line in lines[4:-2]) / MEGABYTE < 2 * 80


def test_io_of_the_living_and_the_dead():
    write = "open('file', 'wb').write(b'x' * 2**25)"
    lines = watch(
        f"os.waitpid(child(lambda: {write}), 0); {write}; time.sleep(0.3); open('file', 'rb').read()"
    )
    assert total(lines, "write_bytes_per_second") / MEGABYTE == pytest.approx(64, rel=0.03)
    assert total(lines, "read_bytes_per_second") / MEGABYTE == pytest.approx(32, rel=0.05)


def test_the_default_intervals_and_streams():
    script = "read word; echo $word; echo error >&2; sleep 5.3; exit 7"
    result = subprocess.run(
        [COMMAND, "monitor", "--", "sh", "-c", script], input="in\n", capture_output=True, text=True
    )
    first, last = map(json.loads, result.stderr.removeprefix("error\n").splitlines())
    assert (result.returncode, result.stdout, last["exit_status"]) == (7, "in\n", 7)
    assert first["seconds"] == pytest.approx(5, abs=0.25) and 8 <= first["samples"] <= 10


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN + 1]
)
def test_signals_are_passed_on(number):
    # If the signal comes just before a sleep begins, Python runs the handler only after that sleep.
    script = f"signal.signal({number}, lambda *_: os._exit(42)); print(flush=True)\n"
    script += "for _ in range(6000): time.sleep(0.01)"
    with started(script) as (process, _):
        process.send_signal(number)
        assert process.wait(30) == 42 == log()[-1]["exit_status"]


def test_ctrl_c_arrives_once():
    script = "got = []; signal.signal(2, lambda *_: got.append(1)); print(flush=True)\n"
    script += "while not got: time.sleep(0.01)\ntime.sleep(0.3); os._exit(len(got))"
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(COMMAND, [COMMAND, *arguments(script)])
    os.read(terminal, 100), os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
    os.close(terminal)


@pytest.mark.parametrize("victim", ["command", "monitor"])
def test_the_log_outlives_a_kill(victim):
    script = "print(os.getpid(), flush=True); time.sleep(60)"
    with started(script, "--window", "0.05", "--chart", "chart.svg") as (process, pid):
        while Path("log").read_text().count("\n") < 3:
            time.sleep(0.02)
        if victim == "monitor":
            process.kill(), process.wait()
        os.kill(int(pid), signal.SIGKILL)
        assert process.wait(30) == -signal.SIGKILL
    assert (
        log()[-1].get("signal") == (9 if victim == "command" else None)
        and log()[-1]["rss_bytes"]["max"] > MEGABYTE
    )
    assert Path("chart.svg").exists() == (victim == "command")


@pytest.mark.parametrize(
    "words",
    [
        "--from mine --chart link",
        "-o link -- sh mine",
        "--chart mine -- sh mine",
        "-o new --chart ./new -- true",
    ],
)
def test_an_output_does_not_replace_an_input(words):
    Path("mine").write_text("touch ran")
    Path("link").symlink_to("mine")
    assert "would replace" in command("monitor", *words.split(), status=1).stderr
    assert Path("mine").read_text() == "touch ran" and not Path("ran").exists()


def test_a_log_that_cannot_be_written_does_not_stop_the_command():
    result = command(
        "monitor", "--window", 0.02, "-o", "/dev/full", "--", "sh", "-c", "sleep 0.2; exit 3", status=3
    )
    assert result.stderr == "warning: /dev/full: cannot write the log: No space left on device\n"


def test_the_command_gets_its_words_and_its_signal_mask_unchanged():
    words = ["-o", "--help", "--", "a b", "", "[1,2]", "$(x);'\""]
    assert command("monitor", "--", "printf", "%s\n", *words).stdout.splitlines() == words
    state = "grep", "^Sig[BI]", "/proc/self/status"
    assert command("monitor", "--", *state).stdout == subprocess.check_output(state, text=True)


VENDORS = """
#include <stdint.h>
struct rates { unsigned gpu, memory; };
struct memory { unsigned long long total, free, used; };
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, void** device) {
  return *device = (void*)(uintptr_t)(i + 1), 0;
}
int nvmlDeviceGetUtilizationRates(void* device, struct rates* r) {
  static unsigned calls;
  return device == (void*)1 ? (*r = (struct rates){calls++ % 2 ? 80 : 40, 1}, 0) : 3;
}
int nvmlDeviceGetMemoryInfo(void* device, struct memory* m) {
  return *m = (struct memory){1ULL << 36, 1, (uintptr_t)device << 33}, 0;
}
int rsmi_init(uint64_t flags) { return flags != 0; }
int rsmi_num_monitor_devices(uint32_t* count) { return *count = 1, 0; }
int rsmi_dev_busy_percent_get(uint32_t device, uint32_t* percent) { return *percent = 25, device; }
int rsmi_dev_memory_usage_get(uint32_t device, int type, uint64_t* used) {
  return *used = 5ULL << 32, device + type;
}
"""


def test_gpus_through_imitations_of_the_vendors_libraries(tmp_path):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libnvidia-ml.so.1"],
        input=VENDORS,
        text=True,
        check=True,
    )
    os.link("libnvidia-ml.so.1", "librocm_smi64.so")
    options = "--interval", "0.02", "--chart", "chart.svg", "--window", "100"
    (line,) = watch("time.sleep(0.5)", *options, LD_LIBRARY_PATH=str(tmp_path))
    assert 45 < line["gpu0_percent"]["mean"] < 75 and line["gpu0_percent"]["max"] == 80
    assert "gpu1_percent" not in line and line["gpu2_percent"] == {"mean": 25, "max": 25}
    assert [line[f"gpu{i}_memory_bytes"]["max"] for i in range(3)] == [2**33, 2**34, 5 * 2**32]
    assert "GPU memory, in bytesgpu0gpu1gpu2" in texts_of("chart.svg")


def texts_of(chart):
    return ["".join(text.itertext()) for text in ElementTree.parse(chart).findall(".//{*}text")]


def test_charts():
    command("monitor", "--chart", "chart.svg", "--", "true", '</text>&"\x01\udcff\uffff')
    assert texts_of("chart.svg")[0] == 'true </text>&"\\u0001\ufffd\ufffd'

    command("monitor", "--from", SAVED, "--chart", "chart.svg")
    assert "CPU, in percent of a core" in texts_of("chart.svg")

    # A long log with one spike, among other output, whose last line is cut short.
    line = json.loads(SAVED.read_text().splitlines()[0])

    def spike(i):
        return {
            "elapsed": 5 * i + 5,
            "seconds": 5,
            "cpu_percent": {"mean": 10, "max": 790 if i == 7777 else 10},
        }

    lines = [json.dumps(line | spike(i), sort_keys=i > 0) for i in range(20_000)]
    Path("log").write_text("\n".join(["{other output", *lines, lines[0][:50]]))
    command("monitor", "--from", "log", "--chart", "chart.svg")
    assert {"800", "25 h"} <= set(texts_of("chart.svg")) and Path("chart.svg").stat().st_size < 300_000


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("-o old -- no-such-command", 1, "no-such-command: cannot run the command: No such file"),
        ("-o none/log -- touch ran", 1, "none/log: cannot write the log"),
        ("--chart none/chart.svg -- touch ran", 1, "none/chart.svg: cannot create"),
        ("--from old --chart chart.svg", 1, "old: this is not a log"),
        ("--from newer --chart chart.svg", 1, "newer: line 1: the log has format version 2"),
        ("--interval 0 -- touch ran", 2, "interval"),
        ("--window nan -- touch ran", 2, "number"),
        ("", 2, "COMMAND"),
        ("touch ran", 2, "COMMAND after --"),
        ("--fast -- touch ran", 2, "--fast"),
    ],
)
def test_refusals(words, status, message):
    Path("old").write_text("kept\n"), Path("newer").write_text('{"version": 2}\n')
    assert message in command("monitor", *words.split(), status=status).stderr
    assert sorted(os.listdir()) == ["newer", "old"] and Path("old").read_text() == "kept\n"
