"""An encoder-decoder's loss and gradients are transformers' own, and its saved model replies as hftrain does."""

import io
import json
import subprocess
import sys
from functools import cache

import pytest
import torch
import transformers

import hftrain
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.errors import UserError
from hftrain.generation.sampling import generate
from hftrain.methods.seq2seq.replying import decoder_start
from hftrain.runs.folder import read_metrics
from hftrain.trainers import check_trainer
from scripts.kill_cases import ZERO3
from tests import tiny
from tests.batching.test_footprint import assert_close, job_for
from tests.methods import cases
from tests.processes import ROOT, free_port
from tests.publish.cards import use
from tests.tasks import encoder_decoders
from tests.tasks.encoder_decoders import FAMILIES, LANGUAGES, language_words, served

ROWS = encoder_decoders.rows(6)
SOURCES = [row["source"] for row in ROWS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: encoder_decoders.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def words(saved, tmp_path):
    def words(family, *more, rows=ROWS):
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        given = ["method=seq2seq", f"model.name={saved(family)}", f"data.train={data}", *language_words(family)]
        steps = ["train_batch_size=6", "args.max_steps=2", "args.learning_rate=1e-2", "evaluation.max_new_tokens=12"]
        return [*given, *steps, f"output_dir={tmp_path / 'run'}", *more]

    return words


def step_of(trainer):
    trainer.prepare()
    loss = trainer.training_step(trainer.model, {"examples": list(trainer.train_dataset)})
    return loss, {name: weight.grad for name, weight in trainer.model.named_parameters() if weight.grad is not None}


def plain_step(model, folder, family, smoothing=0.0):
    languages = dict(zip(("src_lang", "tgt_lang"), LANGUAGES.get(family, ()), strict=False))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **languages)
    examples = [tokenizer(row["source"], text_target=row["target"], return_token_type_ids=False) for row in ROWS]
    batch = transformers.DataCollatorForSeq2Seq(tokenizer)(examples)
    model.zero_grad()
    outputs = model(**batch)
    smoother = transformers.trainer_pt_utils.LabelSmoother(smoothing)
    loss = smoother(outputs, batch["labels"]) if smoothing else outputs.loss
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize(
    ("family", "smoothing", "more"),
    [
        *((family, 0.0, []) for family in FAMILIES),
        ("t5", 0.1, ["packing.enabled=false"]),
        ("marian", 0.1, ["args.activation_checkpointing=true"]),
        ("flan-t5", 0.0, ["peft=lora", "peft.init_lora_weights=false", "peft.lora_dropout=0"]),
        ("bart", 0.1, ["peft=lora", "peft.target_modules=[q_proj,lm_head]", "peft.init_lora_weights=false"]),
    ],
)
@pytest.mark.slow_after(2)
def test_the_loss_and_the_gradients_are_transformers_own(family, smoothing, more, words, saved, monkeypatch):
    monkeypatch.setattr("hftrain.packed.head._CPU_TILE", 50)
    monkeypatch.setattr("hftrain.packed.head.chunk_size", lambda *_: 3)
    monkeypatch.setattr("hftrain.methods.seq2seq.target_losses.chunk_size", lambda *_: 3)
    settings = [f"args.label_smoothing_factor={smoothing}", "packing.token_budget=48", *more]
    trainer = cases.trainer_for(words(family, *settings))
    found = step_of(trainer)
    assert trainer.target_losses.lean == ("packing.enabled=false" not in more)
    assert len(trainer.split(list(trainer.train_dataset))[0]) > 1
    torch.testing.assert_close(found, plain_step(trainer.model, saved(family), family, smoothing), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow_after(2)
def test_the_saved_model_has_every_weight_as_it_was_trained(family, words, tmp_path):
    trainer = cases.trainer_for(words(family, "args.weight_decay=0.1", "args.save_strategy=no"))
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_a_model_that_changes_its_logits_computes_them_itself(words):
    trainer = cases.trainer_for(words("t5"))
    own = trainer.model.forward

    def capped(**inputs):
        outputs = own(**inputs)
        outputs.logits = torch.tanh(outputs.logits / 30) * 30
        return outputs

    trainer.model.forward = capped
    trainer.prepare()
    assert not trainer.target_losses.lean


def test_a_pass_is_bounded_by_the_longest_of_each_side(words):
    trainer = cases.trainer_for(words("t5", "packing.token_budget=420", "packing.enabled=false"))
    trainer.prepare()
    long, short = [5] * 100, [5] * 4
    examples = [{"input_ids": long, "labels": short}, {"input_ids": short, "labels": long}] * 2
    assert sorted(map(sorted, trainer.split(examples)[0])) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("family", ["flan-t5", "bart"])
@pytest.mark.parametrize("lengths", [(200, 24), (24, 200)])
@pytest.mark.slow_after(1)
def test_the_memory_estimate_covers_both_stacks(family, lengths, tmp_path):
    sizes = {"d_kv": 32, "d_ff": 384, "num_layers": 3, "num_decoder_layers": 6, "dropout_rate": 0.1}
    if family == "bart":
        sizes = {"encoder_layers": 3, "decoder_layers": 6, "encoder_ffn_dim": 384, "decoder_ffn_dim": 384}
        sizes["max_position_embeddings"] = 256
    model = encoder_decoders.save(tmp_path / "model", family, d_model=128, **sizes)
    rows = [{"source": letter * lengths[0], "target": "x" * lengths[1]} for letter in "xyzq"]
    job = job_for(model, tmp_path, "method=seq2seq", "train_batch_size=4", length=460, rows=rows)
    # It does not know which side the tokens are on, and takes the one that holds more.
    assert_close(job, low=0.9, high=1.7)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow_after(2)
def test_the_engine_replies_as_generate_does(family):
    tokenizer = encoder_decoders.make_tokenizer(family)
    model = encoder_decoders.make_model(family, tokenizer).eval()
    sources, start = tokenizer(SOURCES)["input_ids"], decoder_start(model, tokenizer)
    unhindered = generate(model, sources, (), 8, start=start)
    # Ban one token that it would write, and stop at others, so that rows leave the batch at different times.
    model.generation_config.bad_words_ids = [[unhindered[0].ids[0]]]
    stops = [reply.ids[at] for at, reply in enumerate(generate(model, sources, (), 8, start=start)[2:4], 2)]
    replies = generate(model, sources, stops, 8, batch_size=4, start=start)

    forced = {"decoder_start_token_id": start[0], "forced_bos_token_id": start[1] if start[1:] else None}
    for ids, reply in zip(sources, replies, strict=True):
        expected = model.generate(torch.tensor([ids]), max_new_tokens=8, eos_token_id=stops, **forced)[0].tolist()
        has_last = reply.stopped or model.generation_config.forced_eos_token_id is not None
        assert [*start, *reply.ids] == (expected[:-1] if has_last else expected)


@pytest.mark.parametrize(
    ("family", "peft"),
    [*((family, "none") for family in ("flan-t5", "marian", "mbart", "mbart50", "pegasus")), ("nllb", "lora")],
)
@pytest.mark.slow_after(1)
def test_plain_generate_on_the_saved_model_gives_the_prediction(family, peft, words, tmp_path):
    result = hftrain.train(words(family, f"peft={peft}", 'data.system="what is:"', "args.max_steps=16"))
    expected = [row["prediction"] for row in hftrain.predict(result.output_dir, ROWS)]
    folders = [result.model_dir]
    if peft == "lora":
        main(["export", str(result.output_dir), str(tmp_path / "merged")])
        folders.append(tmp_path / "merged")
    for folder in folders:
        assert any(expected) and served(folder, [f"what is: {source}" for source in SOURCES]) == expected
        assert not list(folder.glob("chat_template*"))
        card = use(folder)
        tokenizer, (output,) = card["tokenizer"], card["output"].tolist()
        (own,) = hftrain.predict(result.output_dir, [{"source": "Your text"}])
        assert tokenizer.decode(output, skip_special_tokens=True).strip() == own["prediction"]
        if family in LANGUAGES:
            source, target = tokenizer.convert_tokens_to_ids(list(LANGUAGES[family]))
            assert source in card["inputs"]["input_ids"] and output[family != "mbart"] == target


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_the_remedy_for_missing_characters_works(peft, words, saved, tmp_path):
    family = "flan-t5"
    rows = [{"source": "red {", "target": "{ yes\n no}"}, {"source": "cat", "target": "< one"}]
    with pytest.raises(UserError, match=r"rows.jsonl, line 1: its target has '\{\}'") as refusal:
        hftrain.train(words(family, rows=rows))
    remedy = str(refusal.value).partition(", set '")[2].partition("'")[0]
    longer = words(family, remedy, f"peft={peft}", "args.max_steps=60", "args.learning_rate=2e-2", rows=rows)
    if peft == "none":  # transformers would put the embeddings in place of Flan-T5's head.
        own = cases.weights(saved(family))["lm_head.weight"]
        assert cases.trainer_for(longer).model.lm_head.weight[: len(own)].equal(own)
    result, targets = hftrain.train(longer), [row["target"] for row in rows]
    assert [row["prediction"] for row in hftrain.predict(result.output_dir, rows)] == targets
    main(["export", str(result.output_dir), str(tmp_path / "merged")])
    for folder in (result.model_dir, tmp_path / "merged"):
        assert served(folder, [row["source"] for row in rows]) == targets


def test_chat_and_a_model_that_hftrain_did_not_train(words, saved, tmp_path, capsys, monkeypatch):
    run = hftrain.train(words("nllb", "data.system=one", "args.max_steps=16")).output_dir
    expected = [row["prediction"] for row in hftrain.predict(run, ROWS)]
    settings = [*language_words("nllb"), "data.system=one", "evaluation.max_new_tokens=12"]
    base = [row["prediction"] for row in hftrain.predict(saved("nllb"), ROWS, settings)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved("nllb"), src_lang="deu_Latn")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(saved("nllb"))
    options = {"forced_bos_token_id": tokenizer.convert_tokens_to_ids("ron_Latn"), "max_new_tokens": 12}
    output = model.generate(**tokenizer(f"one {SOURCES[0]}", return_tensors="pt"), **options)
    assert base[0] == tokenizer.decode(output[0], skip_special_tokens=True).strip() and base != expected

    capsys.readouterr()
    main(["chat", str(run), "--base", "--input", str(tmp_path / "rows.jsonl"), "--max-new-tokens", "12"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["reply"], line["base_reply"]) for line in lines] == list(zip(expected, base, strict=True))
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join([*SOURCES[:2], "red {"])))
    main(["chat", str(run), "--max-new-tokens", "12"])
    printed = capsys.readouterr()
    assert [line.strip() for line in printed.out.splitlines()[:2]] == expected[:2] and "lost '{'" in printed.err


def test_each_source_is_answered_once_and_scored_against_all_its_references(words, tmp_path):
    import sacrebleu

    run = hftrain.train(words("t5", "args.max_steps=20", rows=[{"source": "red", "target": "yes one two three"}]))
    references = {"red": ["no", "yes one two three"], "cat": ["yes one two three no"], "dog": ["one", "two", "yes one"]}
    rows = sorted(({"src": key, "tgt": text} for key in references for text in references[key]), key=lambda r: r["tgt"])
    scores = hftrain.evaluate(run.output_dir, ["evaluation.metrics=[bleu,chrf,exact_match,rougeL]"], eval_data=rows)
    replies = served(run.model_dir, references)
    assert replies == ["yes one two three"] * 3 and (scores["data"]["examples"], scores["data"]["answered"]) == (6, 3)
    streams = [[(own + [None] * 3)[at] for own in references.values()] for at in range(3)]
    assert 0 < scores["eval_bleu"] == pytest.approx(sacrebleu.corpus_bleu(replies, streams).score)
    assert scores["eval_chrf"] == pytest.approx(sacrebleu.corpus_chrf(replies, streams).score)
    assert (scores["eval_exact_match"], scores["eval_rougeL"]) == pytest.approx((1 / 3, (1 + 8 / 9 + 2 / 3) / 3))


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [
        ("t5", "args.fp16=true", "overflows in float16"),
        ("mt5", "model.dtype=float16", "overflows in float16"),
        ("t5", "trainer.target_language=de", "no language tokens"),
        ("nllb", "trainer.source_language=null", "multilingual.*deu_Latn"),
        ("mbart50", "trainer.target_language=ro", "not one of this model's languages"),
        ("bart", "trainer.max_target_length=65", "more than the model's context of 64"),
        ("bart", "trainer.max_target_length=0", "trainer.max_target_length=0"),
        ("t5", "args.neftune_noise_alpha=5", "Remove args.neftune_noise_alpha"),
        ("t5", "data.train_on=everything", "Remove data.train_on"),
        ("t5", "hooks.score={_target_: hftrain.hooks.lm_eval, tasks: piqa}", "needs a causal model"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_the_weights_load(family, setting, message, words, monkeypatch):
    monkeypatch.delattr("hftrain.models.trainable.load_weights")
    with pytest.raises(UserError, match=message):
        hftrain.train(words(family, setting))


def test_fsdp_is_refused_where_it_would_replace_the_head(words, monkeypatch):
    monkeypatch.setattr("hftrain.methods.seq2seq.engine_name", lambda args: "fsdp")
    check_trainer(load_config(words("t5")))
    for family in ("flan-t5", "mt5"):
        with pytest.raises(UserError, match="in place of its output head"):
            check_trainer(load_config(words(family)))


def test_a_model_of_another_kind_is_refused_with_the_method_that_fits(words, tiny_llama, saved, tmp_path):
    rows = [{"prompt": "red", "completion": "yes"}]
    for family in ("t5", "bart"):
        with pytest.raises(UserError, match=r"is an encoder-decoder model.*method=seq2seq"):
            hftrain.train(words(family, rows=rows)[1:])
    with pytest.raises(UserError, match=r"needs an encoder-decoder.*method=sft"):
        hftrain.train(words("t5", f"model.name={tiny_llama}", rows=rows))
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(saved("t5")), str(tmp_path / "model.gguf")])


@pytest.mark.slow
def test_two_processes_with_layerdrop_and_with_a_head_that_is_not_tied(words, tmp_path):
    """The contract tests launch BART. With three sources, one rank waits while the other answers its second."""
    dropping = encoder_decoders.save(tmp_path / "dropping", "nllb", encoder_layerdrop=0.5, decoder_layerdrop=0.5)
    held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", ROWS[:3])
    shared = [f"data.eval={held_out}", "evaluation.metrics=chrf", "evaluation.batch_size=1", "args.optim=sgd"]
    shared += ["args.eval_on_start=false", "args.eval_steps=2", "evaluation.max_new_tokens=6"]
    (tmp_path / "zero3.json").write_text(json.dumps(ZERO3))
    jobs = {"nllb": words("nllb", *shared), "marian": words("marian", *shared), "flan-t5": words("flan-t5", *shared)}
    spread = {"nllb": [f"model.name={dropping}"], "flan-t5": [f"args.deepspeed={tmp_path / 'zero3.json'}"]}
    launched = [[*job, *spread.get(name, []), f"output_dir={tmp_path / name}"] for name, job in jobs.items()]
    (tmp_path / "loop.py").write_text("import hftrain, json, sys\nfor w in json.loads(sys.argv[1]): hftrain.train(w)")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    launch += [f"--master_port={free_port()}", tmp_path / "loop.py", json.dumps(launched)]
    done = subprocess.run(launch, capture_output=True, text=True, cwd=ROOT, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    for name, job in jobs.items():
        alone = hftrain.train([*job, f"output_dir={tmp_path / f'{name}-alone'}"])
        logged = {key: value for row in read_metrics(tmp_path / name) for key, value in row.items()}
        for key in ("eval_loss", "eval_chrf"):
            assert logged[key] == pytest.approx(alone.metrics[key], rel=1e-4), (name, key)
