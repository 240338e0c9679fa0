"""What was dropped or changed on the way from rows to examples, in words."""

from collections.abc import Mapping

# Each follows "3 rows". Those that lose something are warnings. A count's key may be `REASON:DETAIL`.
_LOSSES = {
    "skipped_bad_rows": "skipped as bad (data.skip_bad_rows)",
    "dropped_too_long": "dropped as longer than data.max_length={max_length}",
    "dropped_prompt_too_long": "dropped because the prompt alone fills data.max_length={max_length}",
    "dropped_nothing_to_learn": "dropped as empty or with no token to train on",
    "dropped_labelled_false": "dropped because the label is false",
    "dropped_turned_off": "dropped as turned off by a weight of 0",
    "truncated": "truncated to data.max_length={max_length}",
    "lost_stop_token": "lost the stop token in truncation (data.overflow=drop leaves such rows out)",
    "target_truncated": "with the target cut at {detail} tokens, and so with no stop token (trainer.max_target_length)",
    "dropped_target_too_long": "dropped because the target has more than {detail} tokens (trainer.max_target_length)",
    "dropped_clip_too_long": "dropped because the clip lasts more than {detail} s (split it, with its transcript)",
    "dropped_transcript_too_long": "dropped because the transcript has more than {detail} tokens",
    "lost_character": "lost {detail}, which the vocabulary lacks (model.new_tokens adds a character to it)",
    "special_tokens_in_target": "with special tokens in the target, which are trained but left out of predictions",
    "special_tokens_as_text": "with special-token strings, kept as text (see data.special_tokens=parse)",
    "mark_without_picture": "with <image> or <img> but no column of pictures, so that stays text",
    "list_as_json": "with a list written as its JSON text (data.columns takes its first item as NAME.0)",
    "template_omits_earlier_answer": "with words of an earlier answer that the chat template leaves out",
    "template_omits_schema": "with parts of a tool's schema that the chat template leaves out",
}
REASONS = _LOSSES | {
    "split": "split into pieces of data.max_length={max_length}",
    "target_respelt": "with a target that the tokenizer gives back with other spacing, or other forms of a character",
    "split_by_turn": "split into several examples, because the chat template rewrites earlier answers",
    "system_in_user_turn": "with the system prompt moved into the user's turn, as the chat template has no system role",
    "reasoning_in_answer": "with the reasoning put in <think> tags, as the chat template has no place for it",
    "reasoning_retagged": "with another model's reasoning tags replaced by the template's (see data.literal)",
    "template_omits_earlier_reasoning": "with reasoning in an untrained turn, which the chat template leaves out",
    "template_omits_names": "with a message's name, which the chat template leaves out",
    "template_omits_ids": "with the ids of tool calls, which the chat template leaves out",
    "tools_listed_once": "with a tool that is repeated or already in the system prompt, which is listed once",
    "turns_after_the_last_answer": "with turns after the last trained answer, which are left out",
    "weight_on_a_prompt": "with a weight of 1 on a turn that is no answer, which only data.train_on=everything trains",
    "chat_as_history": "with a chat that is read as the history of the row's prompt",
    "reference_from_column": "with the answer column as the reference, and not the chat's last answer",
    "untyped_parts": 'with blocks such as {"text": ...}, which are read as content and not as JSON',
    "prefill": "with a prompt that ends in the start of the answer, which is given and not trained",
    "tools_wrapped": "with a bare function schema, which is wrapped as chat templates expect",
    "transcript": "read as a dialogue of turns (data.literal=true keeps the text as it is)",
    "written_as_json": "with an object or a list written as its JSON text",
    "case_changed": "with the transcript put in the letter case that the model's vocabulary has",
    "punctuation_left_out": "trained without the punctuation that the model's vocabulary lacks",
    "no_label": "with no label",
    "empty_label_cell": "with an empty cell in a column of 0 and 1, which is read as 0",
    "labels_without_a_column": "with no column for some of the labels, which are read as 0",
    "chosen_only": "trained on the chosen answer alone (method=dpo uses both)",
    "label_as_answer": "trained to answer the text with its label (data.columns.text=text trains on the text itself)",
}


def count_lines(counts: Mapping[str, int], max_length: int) -> list[tuple[bool, str]]:
    """A sentence for each count, with whether something was lost."""
    lines = []
    for key, count in counts.items():
        reason, _, detail = key.partition(":")
        words = REASONS.get(reason, key.replace("_", " ")).replace("{max_length}", str(max_length))
        words = words.replace("{detail}", detail)
        lost = reason in _LOSSES or reason.startswith("dropped")
        lines.append((lost, f"{count:,} {'row' if count == 1 else 'rows'} {words}"))
    return lines
