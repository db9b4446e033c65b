"""lm-eval as an oracle, on local files."""

import json
import random

import pytest

from support import prose
from tools import evaluate


def question_records(count):
    """Plain ones, one without a context, and some as HellaSwag has them, with its tags."""
    draw = random.Random(0)
    for i in range(count):
        endings = [prose(1, seed=4 * i + j)[: draw.randrange(6, 20)].strip() for j in range(4)]
        record = {"ctx": prose(1, seed=999 + i) * (i > 0), "endings": endings, "label": draw.randrange(4)}
        if i % 3 == 2:
            record |= {"activity_label": "Rowing", "ctx_a": "[header] How to row [title] Sit down.", "ctx_b": "the OAR"}
            record["endings"] = [f"[step] {ending}  now" for ending in endings]
        yield record


def compare_with_lm_eval(run, folder, texts, count, **model):
    """tools/evaluate.py on `run` gives lm-eval's scores for the same files, and each ending's log-likelihood too."""
    import datasets
    from lm_eval import evaluator
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks.hellaswag.utils import process_docs

    records = list(question_records(count))
    for name, rows in (("texts", [{"text": text} for text in texts]), ("questions", records)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    asked = [
        process_docs(datasets.Dataset.from_list([record]))[0]
        if "ctx_a" in record
        else {"query": record["ctx"], "choices": record["endings"], "gold": record["label"]}
        for record in records
    ]

    def task(name, rows, metrics, **settings):
        table = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
        settings |= dict(task=name, custom_dataset=lambda **_: table, test_split="test", num_fewshot=0)
        return ConfigurableTask(config=settings | {"metric_list": [{"metric": metric} for metric in metrics]})

    tasks = {
        "texts": task(
            "texts", [{"text": text} for text in texts], ["bits_per_byte"],
            output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text",
        ),
        "questions": task(
            "questions", [{key: row[key] for key in ("query", "choices", "gold")} for row in asked],
            ["acc", "acc_norm"], output_type="multiple_choice",
            doc_to_text="query", doc_to_choice="choices", doc_to_target="gold",
        ),
    }  # fmt: skip
    lm = HFLM(device="cpu", batch_size=4, **model)
    theirs = evaluator.evaluate(lm, tasks, bootstrap_iters=0)

    files = dict(data=(str(folder / "texts.jsonl"),), choices=(str(folder / "questions.jsonl"),))
    endings, losses = [], evaluate.losses

    def noting(*arguments):
        for window, nats in losses(*arguments):
            endings.append(-nats.sum())
            yield window, nats

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "losses", noting)
        ours = evaluate.main(evaluate.Config(run=str(run), seq_len=model.get("max_length"), **files))
    assert ours["text"]["bits_per_byte"] == pytest.approx(theirs["results"]["texts"]["bits_per_byte,none"], rel=1e-5)
    for metric in ("acc", "acc_norm"):
        assert ours["choices"][0][metric] == pytest.approx(theirs["results"]["questions"][f"{metric},none"])
    samples = sorted(theirs["samples"]["questions"], key=lambda sample: sample["doc_id"])
    likelihoods = [score for sample in samples for score, _ in sample["filtered_resps"]]
    assert endings[-4 * count :] == pytest.approx(likelihoods, rel=1e-4)
    return lm
