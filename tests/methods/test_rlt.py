import json

import pytest
import torch
import transformers

import hftrain
from hftrain.methods.rlt.layout import STUDENT_SYSTEM, TEACHER_SYSTEM
from hftrain.methods.rlt.teacher import StudentReward
from tests.methods import cases
from tests.tiny import load_trained


def test_the_worked_example():
    reward = StudentReward(layouts=None).combine(torch.tensor([-1.0, -3.0]), torch.tensor([0.5, -0.1]), closed=False)
    assert reward == pytest.approx(-3.645)


def test_the_reward_equals_a_plain_computation(case, sft_adapter, tiny_llama):
    trainer = cases.trainer_for([*case("rlt"), f"model.name={sft_adapter}", "peft=lora"])
    tokenizer, teacher, student = trainer.processing_class, load_trained(sft_adapter), load_trained(tiny_llama)
    completions = ["a red cat<|end_of_explanation|> no<|end_of_explanation|>", "one two", "<|end_of_explanation|>"]
    expected = []
    for row, completion in zip(cases.rows("rlt", 3), completions, strict=True):

        def start(system, row=row):
            chat = [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}]
            return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

        encode, solution = tokenizer.encode, row["solution"]
        told = encode("\n\n") + encode(completion.split("<|end_of_explanation|>")[0])
        given = f"<|begin_of_solution|>{solution}<|end_of_solution|>\n\n<|begin_of_explanation|>"
        ids = encode(start(TEACHER_SYSTEM) + given) + told
        written = cases.token_log_probabilities(teacher, ids, 0.7)[-len(told) :]
        ids = encode(start(STUDENT_SYSTEM) + "<|begin_of_thought|>") + told
        gaps = written - cases.token_log_probabilities(student, ids, 0.7)[-len(told) :]
        ids += encode("<|end_of_thought|>\n\n<|begin_of_solution|>") + encode(solution)
        solved = cases.token_log_probabilities(student, ids, 0.7)[-len(encode(solution)) :]
        reward = solved.mean() + 0.01 * solved.min() - 3 * gaps.mean() - 0.03 * gaps.max()
        expected.append(reward.item() - ("<|end_of_explanation|>" not in completion))
    assert trainer.own_reward(list(trainer.train_dataset)[:3], completions) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_three_recipes_end_to_end(case, tiny_llama, tmp_path):
    small = [word for word in case("rlt") if word.startswith(("data.train", "train_batch_size"))]
    small += [f"model.name={tiny_llama}", "data.max_length=400", "args.activation_checkpointing=false"]
    warm_up = [*small, "recipe=rlt_warmup", f"output_dir={tmp_path / 'warm'}"]
    hftrain.train([*warm_up, "args.max_steps=90", "args.learning_rate=1e-2"])

    settings = [
        "args.num_generations=2",
        "args.max_completion_length=40",
        "args.max_steps=1",
        "hooks.explain.candidates=3",
    ]
    teacher = [
        *small,
        "recipe=rlt_teacher",
        f"model.name={tmp_path / 'warm'}",
        f"trainer.student={tiny_llama}",
        *settings,
    ]
    teacher.append(f"output_dir={tmp_path / 'teacher'}")
    warmed, prompted = cases.trainer_for(warm_up).train_dataset[0], cases.trainer_for(teacher).train_dataset[0]
    length = len(prompted["input_ids"])
    assert warmed["input_ids"][:length] == prompted["input_ids"] and set(warmed["labels"][:length]) == {-100}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    assert tokenizer.decode(warmed["labels"][length:]) == "a red<|end_of_explanation|><|im_end|>"

    data = hftrain.train(teacher).output_dir / "explanations.jsonl"
    written = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    solutions = {row["question"]: row["solution"] for row in cases.rows("rlt", 12)}
    assert len(written) > 6
    for system, question, answer in ([turn["content"] for turn in chat] for chat in written):
        assert system == STUDENT_SYSTEM and answer.startswith("<|begin_of_thought|>\n\n")
        assert answer.endswith(f"<|end_of_thought|>\n\n<|begin_of_solution|>{solutions[question]}<|end_of_solution|>")

    student = [*small, "recipe=rlt_student", f"data.train={data}", f"output_dir={tmp_path / 'student'}"]
    assert hftrain.train([*student, "args.max_steps=1"]).model_dir.is_dir()
