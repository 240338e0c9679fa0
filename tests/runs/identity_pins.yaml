# What release 6c86344 gives for identity_cases.py: folder, data fingerprint, learning rate. Never regenerate it.
cases:
  sft none: [runs/model-sft-601b2086, 8c9ea545199ba8169c0d09ca6aac30cf, 2.0e-05]
  sft lora: [runs/model-sft-6d854206, 8c9ea545199ba8169c0d09ca6aac30cf, 0.001]
  classify none: [runs/bert-classify-9e083a6d, f60ea3b0061b23e74b2220df4d9a4e6a, 5.0e-05]
  classify lora: [runs/bert-classify-e1779b8a, f60ea3b0061b23e74b2220df4d9a4e6a, 0.0005]
  contraclm none: [runs/model-contraclm-18f61173, 3543c4d747946e2ccbf447e76c3f3a43, 2.0e-05]
  contraclm lora: [runs/model-contraclm-5d7b8a1c, 3543c4d747946e2ccbf447e76c3f3a43, 0.001]
  mlm_u none: [runs/bert-mlm_u-95074430, 380363ef42999363f13d8adeae2aeca6, 5.0e-05]
  mlm_u lora: [runs/bert-mlm_u-2a5239e8, 380363ef42999363f13d8adeae2aeca6, 0.001]
  dpo none: [runs/model-dpo-f43fe210, e830fcb0bc2585a148d8e713c5e2a715, 1.0e-06]
  dpo lora: [runs/model-dpo-5a485473, e830fcb0bc2585a148d8e713c5e2a715, 1.0e-05]
  kto none: [runs/model-kto-d17c8e93, 04d3ff722e1d776cd40deb791fc34eff, 1.0e-06]
  kto lora: [runs/model-kto-34612be2, 04d3ff722e1d776cd40deb791fc34eff, 1.0e-05]
  reward none: [runs/model-reward-4b66f215, 299dd5c891a9bda3c7a500bb94afee59, 1.0e-05]
  reward lora: [runs/model-reward-8bc9c564, 299dd5c891a9bda3c7a500bb94afee59, 0.0001]
  grpo none: [runs/model-grpo-517d8d15, cdf8955122f9ed5038578bbe7a4525d4, 1.0e-06]
  grpo lora: [runs/model-grpo-61a9052b, cdf8955122f9ed5038578bbe7a4525d4, 1.0e-05]
  rlt none: [runs/model-rlt-4e6e4381, 7043bb1708dc328dbbdd47135311d9d7, 1.0e-06]
  rlt lora: [runs/model-rlt-c22761a5, 7043bb1708dc328dbbdd47135311d9d7, 1.0e-05]
  chats: [runs/model-sft-24c2c629, 1edde5e3b58bc0768ce3c17b21f86ee2, 2.0e-05]
  one source: [runs/model-sft-095daddc, f880b74cce6ae558dc87b231cae3023e, 2.0e-05]
  list: [runs/model-sft-d74a2ee1, 73894978c153448145614e749764ed4d, 2.0e-05]
  stream: [runs/model-sft-7e18b168, 17ba16ffcf73e74f79d591c1419fe514, 2.0e-05]
  list stream: [runs/model-sft-f8c775d2, eb61da27cfa7757b1491b6888efd427b, 2.0e-05]
  typed defaults: [runs/model-sft-601b2086, 8c9ea545199ba8169c0d09ca6aac30cf, 2.0e-05]
  settings: [runs/model-sft-076f1774, 8c9ea545199ba8169c0d09ca6aac30cf, 0.001]
  origin: [runs/model-sft-6b8f03e3, 8c9ea545199ba8169c0d09ca6aac30cf, 2.0e-05]
  file: [runs/model-sft-989c46a7, f880b74cce6ae558dc87b231cae3023e, 0.001]
  file and recipe: [runs/model-sft-fd28fef6, 8f3366d79ae68a46fbb067aed2d2d090, 0.0002]
  own method: [runs/model-mine-89c59004, 8c9ea545199ba8169c0d09ca6aac30cf, 0.0003]
recipes: {banking77_classify: runs/all-MiniLM-L6-v2-classify-2e2635e1, banking77_sft: runs/SmolLM2-135M-Instruct-sft-bd078c99,
  continued_pretraining: runs/SmolLM2-1.7B-sft-2c0c0c01, contraclm_gpt2: runs/gpt2-contraclm-ad0d89c9, dpo_after_sft: runs/model-dpo-14297571,
  grpo_math: runs/Qwen2.5-1.5B-Instruct-grpo-defc6c7c, full_sft_zero3: runs/Qwen2.5-7B-Instruct-sft-60891d06, kto_after_sft: runs/model-kto-84b130fd,
  mlm_u_bert: runs/bert-base-uncased-mlm_u-3c4de51e, qlora_8b: runs/Qwen3-8B-sft-3aad7f29, reward_model: runs/model-reward-02c9f7cb,
  rlt_student: runs/Qwen2.5-7B-Instruct-sft-8bb0e9df, rlt_teacher: runs/model-rlt-f04ccd99, rlt_warmup: runs/Qwen2.5-7B-Instruct-sft-9ec44c4e}
sweep: [runs/sweep/learning_rate-0.001_peft-none-ff8b24, runs/sweep/learning_rate-0.001_peft-lora-d6d2bb, runs/sweep/learning_rate-0.0001_peft-none-32d9e5,
  runs/sweep/learning_rate-0.0001_peft-lora-0e1ef5]
