"""Fine-tunes a pretrained text classifier from its .pt2, in whole or with low-rank updates (LoRA).

python finetune.py [--lora] [--data FILE]

The model starts out telling praise from blame. Each line of FILE is 0 or 1, a tab and a text. Without one,
it learns to tell delivery from product, on sentences made from templates. It writes the tuned model as
tuned.pt2, and with --lora also the adapters alone, in a folder that PEFT opens.
"""

import argparse
import itertools
import random
from pathlib import Path

from tokenizers import Tokenizer
from tqdm import tqdm

import taper
import taper.nn.functional as F

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = (
    "courier delivery parcel dispatch tracking postage mail driver shipping shipment postman packaging",
    "battery screen keyboard camera speaker charger hinge lens display processor touchpad microphone",
)
TEMPLATES = ("The {} was {}.", "I found the {} {}.", "Honestly, this {} is {}!", "Their {} seems {} to me.")
Examples = list[tuple[int, str]]


def export(path: Path) -> None:
    """Needs PyTorch and transformers, once. The archive carries its tokenizer."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer(["An example.", "A longer second example."], padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    extra = {"tokenizer.json": tokenizer.backend_tokenizer.to_str()}
    taper.export.module(
        model, batch.input_ids, batch.attention_mask, path=path, dynamic=(0, 1), extra_files=extra
    )


def made_up(part: slice) -> Examples:
    return [
        (label, template.format(subject, verdict))
        for label, subjects in enumerate(SUBJECTS)
        for subject, verdict, template in itertools.product(
            subjects.split()[part], ("great", "awful", "slow", "fine"), TEMPLATES
        )
    ]


def finetune(program: taper.Program, train: Examples, test: Examples, lora: bool) -> tuple[float, float]:
    """Returns the accuracy before and after."""
    tokenizer = Tokenizer.from_str(program.extra_files["tokenizer.json"])
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)

    def scored(batch: Examples) -> tuple[taper.Tensor, taper.Tensor]:
        encoded = tokenizer.encode_batch([text for _, text in batch])
        inputs = taper.tensor([e.ids for e in encoded]), taper.tensor([e.attention_mask for e in encoded])
        return program(*inputs)["logits"], taper.tensor([label for label, _ in batch])

    def batches(examples: Examples) -> list[Examples]:
        return [examples[i : i + 16] for i in range(0, len(examples), 16)]

    @taper.no_grad()
    def accuracy() -> float:
        results = (scored(batch) for batch in batches(test))
        return float(sum((logits.argmax(1) == labels).sum().item() for logits, labels in results)) / len(test)

    before = accuracy()
    if lora:
        taper.lora.add(program, ["q_lin", "v_lin", "pre_classifier", "classifier"], rank=8, alpha=16)
    parameters = [parameter for parameter in program.parameters() if parameter.requires_grad]
    optimizer = taper.optim.AdamW(parameters, lr=2e-3 if lora else 5e-5)
    with tqdm([batch for _ in range(2) for batch in batches(random.sample(train, len(train)))]) as progress:
        for batch in progress:
            optimizer.zero_grad()
            loss = F.cross_entropy(*scored(batch))
            loss.backward()
            taper.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            progress.set_postfix(loss=loss.item())
    if lora:
        taper.lora.save(program, "adapters")
        taper.lora.merge(program)
    return before, accuracy()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--data", type=Path, metavar="FILE")
    options = parser.parse_args()
    random.seed(0)
    taper.manual_seed(0)
    train, test = made_up(slice(8)), made_up(slice(8, None))
    if options.data:
        lines = [line.split("\t", 1) for line in options.data.read_text().splitlines() if line]
        examples = [(int(label), text) for label, text in random.sample(lines, len(lines))]
        train, test = examples[len(examples) // 10 + 1 :], examples[: len(examples) // 10 + 1]
    archive = Path("classifier.pt2")
    if not archive.exists():
        export(archive)
    program = taper.load(archive, trainable=True)
    before, after = finetune(program, train, test, options.lora)
    program.save("tuned.pt2")
    print(f"Accuracy on held-out texts: {before:.0%} before, {after:.0%} after. Wrote tuned.pt2.")


if __name__ == "__main__":
    main()
