"""Causal models of each family export with a cache, and generate what transformers generates."""

import json
import zipfile

import pytest
import torch
import transformers as hf

import taper
import taper.text
from generation_checks import PROMPTS, assert_generates_like
from oracle import assert_close_to_largest
from text_models import export, save_tiny

WITH_A_CACHE = ("packed", "stepwise")


def repeat(*case):
    return pytest.param(*case, marks=pytest.mark.repeat)


def manifest_of(path):
    return json.loads(taper.load(path).extra_files["taper/text.json"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives the model and the path of its export. Each kind is exported once."""
    made = {}

    def make(kind):
        if kind not in made:
            folder = tmp_path_factory.mktemp(kind)
            made[kind] = save_tiny(kind, folder), folder / "model.pt2"
            export(folder, folder / "model.pt2")
        return made[kind]

    return make


@pytest.mark.parametrize(
    "kind, executions",
    [
        ("mistral", ("packed",)),  # A sliding window.
        ("mixtral", ("packed",)),  # Experts.
        ("bloom", WITH_A_CACHE),  # ALiBi.
        ("mamba", ("stepwise",)),  # Recurrent state.
        ("lfm2", ("stepwise",)),  # Recurrent state beside keys and values.
        repeat("gemma2", ("packed",)),  # A cap on the scores.
        repeat("gpt_oss", WITH_A_CACHE),  # Sinks.
        repeat("rwkv", ("stepwise",)),  # State that does not start at 0, for one sequence at a time.
        repeat("recurrent_gemma", ("stepwise",)),  # State in the modules' attributes.
        repeat("qwen3_next", ("stepwise",)),
    ],
)
def test_generation_with_a_cache(tiny, kind, executions):
    model, path = tiny(kind)
    assert manifest_of(path)["execution"] in executions
    assert_generates_like(model, path)


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "bloom"])
def test_forks_of_a_sequence_keep_their_own_state(tiny, kind):
    model, path = tiny(kind)
    loaded = taper.text.load(path)
    options = {"max_new_tokens": 6, "num_beams": 3, "do_sample": False}
    # The second prompt starts like the first, and the third parts from it.
    for prompt in (PROMPTS[2], [*PROMPTS[2], 9, 30], [*PROMPTS[2][:18], 4]):
        expected = model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :]
        assert loaded.complete(prompt, **options).tokens == expected.tolist()


def test_a_step_does_not_train_and_names_the_cure(tiny):
    with pytest.raises(taper.Error, match="--task tensors"):
        taper.load(tiny("mamba")[1]).train()


def test_the_task_tensors_gives_a_hybrid_model_as_a_plain_network(tiny, tmp_path):
    model, path = tiny("lfm2")
    export(path.parent, tmp_path / "plain.pt2", task="tensors")
    program, ids = taper.load(tmp_path / "plain.pt2"), torch.tensor([PROMPTS[2]])
    assert program.input_names == ["input_ids", "attention_mask"] and program.extra_files == {}
    assert_close_to_largest(program(ids), model(ids).logits.detach())


def test_a_model_that_reads_ahead_gets_no_cache(tmp_path):
    model = save_tiny("bert", tmp_path, is_decoder=False)
    report = export(tmp_path, tmp_path / "model.pt2")
    assert report.execution == "whole"
    reasons = [note.partition(":")[0] for note in report.notes]
    assert reasons == ["the execution cannot be packed", "the execution cannot be stepwise"]
    model.generation_config.use_cache = False  # transformers would use a cache all the same.
    assert_generates_like(model, tmp_path / "model.pt2")


@pytest.mark.repeat
def test_frequencies_that_change_with_the_length_limit_the_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    save_tiny("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=48)
    export(tmp_path, tmp_path / "model.pt2")
    assert taper.text.load(tmp_path / "model.pt2").max_length == 48
    assert_generates_like(hf.AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path / "model.pt2")


@pytest.mark.parametrize(
    "member, value, message",
    [
        ("max_tokens", 0, "max_tokens must be positive"),
        ("batching", "some", "the batching 'some' is unknown"),
        ("tensors", [], "the state has 0 tensors"),
        ("shape", [1, 1 << 40], "may have from 0 to"),
        ("shape", [1, -2], "may have from 0 to"),
        ("shape", [1, 3], "state_0"),
        ("batch_axis", 9, "batch_axis must be an axis of size 1"),
        ("length_axis", 0, "length_axis must be an axis of size 0"),
        ("dtype", "float3", "the dtype 'float3' is unknown"),
    ],
)
def test_a_wrong_description_of_the_state_is_refused(tiny, tmp_path, member, value, message):
    path = tiny("mamba")[1]
    manifest = manifest_of(path)
    state = manifest["state"]
    (state if member in state else state["tensors"][0])[member] = value
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "wrong.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, json.dumps(manifest) if name.endswith("text.json") else source.read(name))
    with pytest.raises(taper.Error, match=message):
        taper.text.load(tmp_path / "wrong.pt2").generate([5], max_new_tokens=1)
