# Every set of defaults that hftrain has had, oldest first. A run keeps the set that it started with, and default folder
# names follow from the first. Never edit a released set: to add a key or change a default, add to an unreleased last one.
#
# A set holds what changed: `base` for the schema, and an entry for each option of `method`, `peft` and `recipe`.
# `earlier`, in the same layout, gives each new key the value that describes how earlier runs behaved.

- base:
    method: {name: sft, model: causal_lm, encoder: hftrain.data.sft.SftEncoder, arguments: transformers.TrainingArguments,
      full_learning_rate: 2.0e-05, adapter_learning_rate: null}
    model:
      name: null
      revision: null
      dtype: auto
      attn_implementation: null
      chat_template: null
      new_tokens: []
      trust_remote_code: false
      config: {}
      _target_: null
    peft: {name: none}
    data:
      columns: {messages: null, system: null, prompt: null, completion: null, reasoning: null, tools: null, text: null,
        text_pair: null, label: null, chosen: null, rejected: null, input_ids: null, labels: null}
      system: null
      subset: null
      split: null
      revision: null
      format: null
      encoding: null
      delimiter: null
      quotes: null
      sheet: null
      train: null
      eval: null
      eval_split: null
      eval_fraction: 0.0
      max_length: null
      overflow: auto
      train_on: answers
      special_tokens: text
      skip_bad_rows: false
      shuffle: true
      streaming: false
      shuffle_buffer: 10000
    train_batch_size: 16
    seed: 42
    args: {}
    trainer: {_target_: hftrain.methods.sft.SftTrainer}
    tokenizer: null
    dataset: null
  method:
    classify:
      method: {name: classify, model: sequence_classification, encoder: hftrain.methods.classify.ClassifyEncoder,
        full_learning_rate: 5.0e-05, adapter_learning_rate: 0.0005}
      trainer: {_target_: hftrain.methods.classify.ClassifyTrainer}
    contraclm:
      method: {name: contraclm}
      trainer: {_target_: hftrain.methods.contraclm.ContraClmTrainer, token_weight: 1.0, sequence_weight: 1.0, temperature: 0.05,
        views: two_passes, dropout: 0.1}
    dpo:
      method: {name: dpo, encoder: hftrain.methods.answers.PairEncoder, arguments: hftrain.methods.dpo.DpoArguments,
        full_learning_rate: 1.0e-06, adapter_learning_rate: 1.0e-05}
      trainer: {_target_: hftrain.methods.dpo.DpoTrainer}
    grpo:
      method: {name: grpo, encoder: hftrain.methods.grpo.PromptEncoder, arguments: hftrain.methods.grpo.GrpoArguments,
        full_learning_rate: 1.0e-06, adapter_learning_rate: 1.0e-05}
      trainer:
        _target_: hftrain.methods.grpo.GrpoTrainer
        rewards: {}
    kto:
      method: {name: kto, encoder: hftrain.methods.kto.KtoEncoder, arguments: hftrain.methods.kto.KtoArguments,
        full_learning_rate: 1.0e-06, adapter_learning_rate: 1.0e-05}
      trainer: {_target_: hftrain.methods.kto.KtoTrainer}
    mlm_u:
      method: {name: mlm_u, model: masked_lm, encoder: hftrain.methods.mlm_u.MlmEncoder, full_learning_rate: 5.0e-05}
      trainer: {_target_: hftrain.methods.mlm_u.MlmTrainer, rate: null, scale_loss: false}
    reward:
      method: {name: reward, model: sequence_classification, encoder: hftrain.methods.reward.RewardEncoder, arguments: hftrain.methods.reward.RewardArguments,
        full_learning_rate: 1.0e-05, adapter_learning_rate: 0.0001}
      trainer: {_target_: hftrain.methods.reward.RewardTrainer}
    rlt:
      method: {name: rlt, encoder: hftrain.methods.rlt.RltEncoder, arguments: hftrain.methods.rlt.RltArguments,
        full_learning_rate: 1.0e-06, adapter_learning_rate: 1.0e-05}
      trainer:
        _target_: hftrain.methods.rlt.RltTrainer
        student: null
        solution_min_weight: 0.01
        kl_weight: 3.0
        kl_max_weight: 0.03
        missing_tag_penalty: 1.0
        rewards: {}
    sft:
      method: {name: sft}
      trainer: {_target_: hftrain.methods.sft.SftTrainer}
  peft:
    lora:
      peft: {name: lora, r: 16, lora_alpha: 32, target_modules: all-linear}
    none:
      peft: {name: none}
    qlora:
      peft: {name: qlora, r: 16, lora_alpha: 32, target_modules: all-linear}
  recipe:
    banking77_classify:
      groups: {method: classify}
      model: {name: sentence-transformers/all-MiniLM-L6-v2}
      data:
        columns: {label: category}
        eval_fraction: 0.03
      train_batch_size: 32
      args: {learning_rate: 0.0002, num_train_epochs: 5, warmup_steps: 0.06, weight_decay: 0.01, logging_steps: 50}
    banking77_sft:
      groups: {peft: lora}
      model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
      data:
        system: Name the banking intent of the message.
        columns: {prompt: text, completion: category}
      train_batch_size: 12
      args: {learning_rate: 0.0015, num_train_epochs: 4, warmup_steps: 0.05, logging_steps: 20, eval_steps: 130,
        eval_on_start: false}
    continued_pretraining:
      model: {name: HuggingFaceTB/SmolLM2-1.7B}
      data: {streaming: true, max_length: 2048, overflow: split}
      train_batch_size: 256
      args: {max_steps: 2000, learning_rate: 5.0e-05, lr_scheduler_type: cosine, warmup_steps: 0.02, weight_decay: 0.1,
        adam_beta2: 0.95, activation_checkpointing: true}
    contraclm_gpt2:
      groups: {method: contraclm}
      model: {name: openai-community/gpt2}
      data: {max_length: 512}
      train_batch_size: 512
      args: {learning_rate: 2.0e-05, weight_decay: 0.1, warmup_steps: 500, num_train_epochs: 12}
    dpo_after_sft:
      groups: {method: dpo, peft: lora}
      data: {max_length: 2048, overflow: drop, eval_fraction: 0.02}
      train_batch_size: 32
      args: {beta: 0.1, num_train_epochs: 1, lr_scheduler_type: cosine, warmup_steps: 0.1, per_device_train_batch_size: 2,
        per_device_eval_batch_size: 2, activation_checkpointing: true}
    full_sft_zero3:
      model: {name: Qwen/Qwen2.5-7B-Instruct}
      data: {max_length: 4096, eval_fraction: 0.01}
      train_batch_size: 128
      args: {learning_rate: 1.0e-05, num_train_epochs: 2, lr_scheduler_type: cosine, warmup_steps: 0.05, activation_checkpointing: true}
    grpo_math:
      groups: {method: grpo, peft: lora}
      model: {name: Qwen/Qwen2.5-1.5B-Instruct}
      data: {system: 'Solve the problem step by step. End with a line of the form ''Answer: NUMBER''.', max_length: 512}
      trainer:
        rewards:
          answer: {_target_: hftrain.methods.rewards.final_number}
          format: {_target_: hftrain.methods.rewards.regex, pattern: 'Answer: -?[\d.,]+\s*$', weight: 0.1}
      train_batch_size: 16
      args: {num_generations: 8, max_completion_length: 512, num_train_epochs: 1, lr_scheduler_type: constant_with_warmup,
        warmup_steps: 10, logging_steps: 1, activation_checkpointing: true}
    kto_after_sft:
      groups: {method: kto, peft: lora}
      data: {max_length: 2048, overflow: drop, eval_fraction: 0.02}
      train_batch_size: 32
      args: {beta: 0.1, num_train_epochs: 1, warmup_steps: 0.1, per_device_train_batch_size: 4, per_device_eval_batch_size: 4,
        activation_checkpointing: true}
    mlm_u_bert:
      groups: {method: mlm_u}
      model: {name: google-bert/bert-base-uncased}
      data: {max_length: 256, eval_fraction: 0.02}
      train_batch_size: 64
      args: {learning_rate: 0.0001, weight_decay: 0.0001, lr_scheduler_type: cosine, warmup_steps: 0.05, num_train_epochs: 3}
    qlora_8b:
      groups: {peft: qlora}
      model: {name: Qwen/Qwen3-8B}
      data: {max_length: 2048, eval_fraction: 0.02}
      train_batch_size: 16
      args: {learning_rate: 0.0002, num_train_epochs: 2, lr_scheduler_type: cosine, warmup_steps: 0.03, activation_checkpointing: true}
    reward_model:
      groups: {method: reward, peft: lora}
      data: {max_length: 2048, overflow: drop, eval_fraction: 0.05}
      train_batch_size: 32
      args: {num_train_epochs: 1, warmup_steps: 0.05, center_rewards_coefficient: 0.01, per_device_train_batch_size: 2,
        per_device_eval_batch_size: 2, activation_checkpointing: true}
    rlt_student:
      model: {name: Qwen/Qwen2.5-7B-Instruct}
      data: {max_length: 32768, overflow: drop}
      train_batch_size: 96
      args: {num_train_epochs: 3, learning_rate: 1.0e-05, lr_scheduler_type: cosine, warmup_steps: 0.1, activation_checkpointing: true}
    rlt_teacher:
      groups: {method: rlt}
      trainer: {student: bespokelabs/Bespoke-Stratos-7B}
      data: {max_length: 16384}
      train_batch_size: 16
      args: {num_generations: 64, max_completion_length: 16384, max_steps: 125, learning_rate: 1.0e-06, lr_scheduler_type: constant,
        per_device_train_batch_size: 1, logging_steps: 1, activation_checkpointing: true}
    rlt_warmup:
      method: {encoder: hftrain.methods.rlt_layout.WarmUpEncoder}
      model: {name: Qwen/Qwen2.5-7B-Instruct}
      data: {max_length: 16384}
      train_batch_size: 16
      args: {num_train_epochs: 10, learning_rate: 1.0e-05, lr_scheduler_type: cosine, warmup_steps: 0.05, weight_decay: 0.0001,
        adam_beta2: 0.95, activation_checkpointing: true}

- base:
    model: {template_tokens: all}
    data: {literal: false, ignore: [], classes: auto, decimal: null}
  recipe:
    rlt_student:
      data: {ignore: [reward]}
  earlier:
    recipe:
      rlt_student:
        data: {ignore: [reward]}
    base:
      model: {template_tokens: chat}
      data: {literal: false, ignore: [], classes: as_written, decimal: null}

- base:
    auto_settings: true
    model: {new_head: class_means, vision_tuning: frozen, processor_config: {}}
    data:
      columns: {image: null}
      rows_together: 4
  earlier:
    base:
      auto_settings: false
      model: {new_head: random, vision_tuning: text_only, processor_config: {}}
      data:
        columns: {image: null}
        rows_together: 4
