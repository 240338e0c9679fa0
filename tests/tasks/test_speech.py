"""Clips as people keep them, and `method=transcribe` beyond what every task has."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import hftrain
from hftrain.cli.main import main
from hftrain.errors import UserError
from hftrain.media.sounds import decode_sound
from hftrain.methods.transcribe.error_rates import error_rates
from hftrain.records import BadRow
from hftrain.runs.folder import read_metrics
from tests.methods import cases
from tests.tasks import speech

ONE_STILL_STEP = ["args.max_steps=1", "args.learning_rate=1e-12", "train_batch_size=3", "data.eval=null"]
SPOKEN = [speech.row(speech.tone("a", seconds), text) for seconds, text in [(0.9, "a b c"), (0.3, "b"), (0.5, "cc a")]]


def examples(words, rows):
    return list(hftrain.inspect([word for word in words if not word.startswith("data.")], train_data=rows).examples())


def without_data(words):
    return [word for word in words if not word.startswith("data.")]


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2), (48000, 1)])
def test_any_rate_and_channel_count_keeps_pitch_and_length(kind, rate, channels):
    samples = decode_sound(speech.as_bytes(np.stack([speech.tone("b", 1, rate)] * channels, 1), rate, kind), 16000)
    assert len(samples) == pytest.approx(16000, rel=0.01) and samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)
    assert np.abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples) == pytest.approx(speech.TONES["b"], abs=2)


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "FLAC", "MP3"])
def test_half_a_file_is_refused(kind):
    data = speech.as_bytes(speech.tone("a", 3), kind=kind)
    with pytest.raises(BadRow, match=r"is cut short|cannot be read"):
        decode_sound(data[: len(data) // 2], speech.RATE)


@pytest.mark.parametrize("size", [b"\xff\xff\xff\xff", b"\x00\xf0\xff\x7f"])
def test_a_wav_from_a_pipe_is_whole(size):
    data = speech.as_bytes(speech.tone("a", 1))
    assert len(decode_sound(data[:4] + size + data[8:40] + size + data[44:], speech.RATE)) == speech.RATE


def test_files_and_arrays_give_the_same_clips(job, tmp_path):
    (folder := tmp_path / "audiofolder" / "train").mkdir(parents=True)
    (folder / "one.flac").write_bytes(speech.as_bytes(samples := speech.tone("a", 0.5, 8000), 8000, "FLAC"))
    (folder / "metadata.csv").write_text("file_name,transcription\none.flac,a b\n")
    words = without_data(job("transcribe"))
    arrays = [
        samples,
        samples.tolist(),
        np.stack([samples] * 2),
        np.stack([samples] * 2, 1),
        (samples * 2**15).astype("int16"),
    ]
    given = [
        hftrain.inspect(words, train_data=[{"audio": {"array": each, "sampling_rate": 8000}, "text": "a b"}])
        for each in arrays
    ]
    for inspected in [hftrain.inspect([*words, f"data.train={folder.parent}"]), *given]:
        data = inspected._inspection.data
        heard = decode_sound(data.encoder.bytes_of(data.train[0]), 8000)
        assert data.train[0]["label"] == "a b" and np.allclose(heard, samples, atol=1e-3)


def test_whisper_starts_once_and_learns_the_transcript_and_its_stop(job):
    shown = repr(hftrain.inspect([*without_data(job("transcribe")), "trainer.language=German"], train_data=SPOKEN[:1]))
    assert "\n<|startoftranscript|><|de|><|transcribe|><|notimestamps|>[[ a b c<|endoftext|>]]\n" in shown


def assert_logged(run, model, loss):
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
    logged = read_metrics(run)[0]
    assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)


def test_whispers_loss_and_gradient_equal_its_own(job, model_for):
    run = hftrain.train([*without_data(job("transcribe")), *ONE_STILL_STEP], train_data=SPOKEN).output_dir
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(model_for("transcribe"))
    model.get_encoder().embed_positions.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(model_for("transcribe"))
    start = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    total = count = 0
    for row in SPOKEN:
        ids = processor.tokenizer.encode(f" {row['text']}", add_special_tokens=False)
        inputs = processor(speech.samples_of(row), sampling_rate=speech.RATE, return_tensors="pt")
        labels = torch.tensor([[-100] * 3 + ids + [processor.tokenizer.eos_token_id]])
        total += model(**inputs, decoder_input_ids=torch.tensor([start + ids]), labels=labels).loss * (len(ids) + 1)
        count += len(ids) + 1
    assert_logged(run, model, total / count)


@pytest.mark.parametrize(
    ("family", "norm"),
    [
        ("wav2vec2", "layer"),
        ("wav2vec2", "group"),
        ("hubert", "layer"),
        ("wavlm", "layer"),
        ("data2vec-audio", "layer"),
    ],
)
@pytest.mark.slow_after(1)
def test_ctc_loss_and_gradient_equal_those_of_each_clip_alone(job, tmp_path, family, norm):
    """A model with group norms would hear the padding."""
    folder = speech.save_ctc(tmp_path / "model", family, feat_extract_norm=norm, ctc_loss_reduction="sum")
    words = [*without_data(job("transcribe_ctc")), f"model.name={folder}", *ONE_STILL_STEP]
    run = hftrain.train(words, train_data=SPOKEN).output_dir
    model, processor = (
        each.from_pretrained(folder) for each in (transformers.AutoModelForCTC, transformers.AutoProcessor)
    )
    model.freeze_feature_encoder()
    options = {"sampling_rate": speech.RATE, "return_tensors": "pt"}
    inputs = [processor(audio=speech.samples_of(row), text=row["text"].upper(), **options) for row in SPOKEN]
    assert_logged(
        run, model, sum(model(**each).loss for each in inputs) / sum(each["labels"].numel() for each in inputs)
    )
    assert [row["prediction"] for row in hftrain.predict(run, SPOKEN)] == speech.served(run / "final", SPOKEN)


def test_masked_time_and_dropped_layers_resume_exactly_on_the_shortest_clips(job, tmp_path, broken_and_whole):
    folder = speech.save_ctc(tmp_path / "model", mask_time_prob=0.3, mask_time_length=20, layerdrop=0.3)
    resumed, whole = broken_and_whole([*job("transcribe_ctc"), f"model.name={folder}"])
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), rtol=0, atol=0)


@pytest.mark.parametrize("overflow", ["auto", "truncate", "split", "drop"])
def test_neither_a_clip_nor_a_transcript_is_ever_cut(job, overflow):
    rows = [speech.row(speech.tone("a", 1.2), "a"), speech.row(speech.tone("a", 1), "a " * 30), *SPOKEN]
    inspected = hftrain.inspect([*without_data(job("transcribe")), f"data.overflow={overflow}"], train_data=rows)
    assert [example["label"] for example in inspected.examples()] == [row["text"] for row in SPOKEN]
    assert "1 row dropped because the clip lasts more than 1 s" in repr(inspected)
    assert "1 row dropped because the transcript has more than 12 tokens" in repr(inspected)


def test_ctc_spells_a_transcript_in_the_models_letters(job):
    (example,) = examples(job("transcribe_ctc"), [speech.row(speech.tone("a", 1), "Abb, c’a - b!")])
    assert example["spelt"] == "ABB C'A B"


@pytest.mark.parametrize(
    ("name", "more", "row", "message"),
    [
        ("transcribe", "trainer.language=null", SPOKEN[0], "as in trainer.language=en"),
        ("transcribe", "trainer.language=germen", SPOKEN[0], "Did you mean german"),
        (
            "transcribe",
            "data.overflow=error",
            speech.row(speech.tone("a", 2), "a"),
            "row 1: its clip lasts more than 1 s",
        ),
        ("transcribe", "seed=0", {"audio": "data:audio/wav;base64,AAAA", "text": "a"}, "cannot be read as WAV"),
        ("transcribe", "seed=0", speech.row(np.zeros(0), "a"), "row 1: its clip is empty"),
        ("transcribe", "seed=0", {"audio": "gone.wav", "text": "a"}, r"row 1: its clip gone\.wav does not exist"),
        ("transcribe_ctc", "seed=0", SPOKEN[0] | {"text": "a 7"}, "has '7', which the model's vocabulary lacks"),
        (
            "transcribe_ctc",
            "seed=0",
            SPOKEN[1] | {"text": "aa" * 5},
            "needs 19 of the model's frames, and its clip has 14",
        ),
        ("transcribe_ctc", "seed=0", speech.row(np.zeros(40), "a"), "too short to hear"),
        ("transcribe_ctc", "trainer.language=en", SPOKEN[0], "is for Whisper"),
    ],
)
def test_what_cannot_be_learnt_is_refused_before_training(job, tmp_path, name, more, row, message):
    with pytest.raises(UserError, match=message):
        hftrain.train([*without_data(job(name)), more], train_data=[row])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("option", ["trainer.language=5", "trainer.max_seconds=long"])
def test_inspect_and_predict_check_the_options_too(job, model_for, option):
    name = option.partition("=")[0]
    with pytest.raises(UserError, match=f"{name}=.*should be"):
        hftrain.inspect([*job("transcribe"), option])
    with pytest.raises(UserError, match=f"{name}=.*should be"):
        hftrain.predict(model_for("transcribe"), SPOKEN, [option])


def test_the_language_is_saved_with_the_model(job, tmp_path):
    final = hftrain.train([*job("transcribe"), "trainer.language=german"]).model_dir
    saved = json.loads((final / "generation_config.json").read_text())
    assert (saved["language"], saved["task"], saved.get("forced_decoder_ids")) == ("de", "transcribe", None)
    again = hftrain.inspect(["method=transcribe", f"model.name={final}"], train_data=SPOKEN)
    assert "<|de|>" in repr(again)


def test_a_whisper_for_english_alone_has_no_language_token(job, tmp_path):
    words = [*job("transcribe"), f"model.name={speech.save_whisper(tmp_path / 'english', multilingual=False)}"]
    assert "<|startoftranscript|><|notimestamps|>[[" in repr(hftrain.inspect(words))
    result = hftrain.train(words)
    assert [row["prediction"] for row in hftrain.predict(result.model_dir, SPOKEN)] == speech.served(
        result.model_dir, SPOKEN
    )
    with pytest.raises(UserError, match="knows only English"):
        hftrain.inspect([*words, "trainer.language=de"])


@pytest.mark.parametrize("name", ["transcribe", "transcribe_ctc"])
@pytest.mark.parametrize(
    "more", [["peft=lora", "args.activation_checkpointing=true"], ["peft=qlora"], ["args.bf16=true"]], ids=" ".join
)
@pytest.mark.slow_after(1)
def test_leaner_ways_lower_the_loss(name, more, job):
    result = hftrain.train([*job(name), *more, "args.eval_on_start=true"])
    losses = [row["eval_loss"] for row in read_metrics(result.output_dir) if "eval_loss" in row]
    assert losses[-1] < losses[0] and all(
        isinstance(row["prediction"], str) for row in hftrain.predict(result.output_dir, SPOKEN)
    )


def test_error_rates_pool_the_clips_and_ignore_case_and_punctuation():
    found = error_rates(["Don’t stop-gap, now!", "नमस्ते दुनिया"], ["dont stop gap  now", "नमस्ते"])
    assert found == pytest.approx({"wer": 1 / 6, "cer": 7 / 30})


def test_pages_play_the_clips(job, tmp_path):
    main(["inspect", *job("transcribe"), "--html", str(tmp_path / "examples.html")])
    hftrain.evaluate(hftrain.train(job("transcribe")).output_dir)
    main(["report", str(tmp_path / "run")])
    for page in (tmp_path / "examples.html", tmp_path / "run" / "report.html"):
        assert '<audio controls src="data:audio/mpeg;base64,' in page.read_text()


@pytest.mark.slow
def test_a_missing_extra_is_named(job):
    script = "import sys; sys.modules['soxr'] = None; from hftrain.cli.main import main; main(sys.argv[1:])"
    done = subprocess.run([sys.executable, "-c", script, *job("transcribe")], capture_output=True, text=True)
    assert done.returncode == 2 and "pip install '.[audio]'" in done.stderr, done.stderr


def test_whisper_still_cannot_start_from_an_empty_shard(model_for):
    """When this fails, `sparing_sharded_sinusoids` is no longer needed."""
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(model_for("transcribe"))
    model.get_encoder().embed_positions.weight.data = torch.empty(0)
    with pytest.raises(TypeError, match="sinusoids"):
        model._init_weights(model.get_encoder())
